import os
from datetime import timedelta
from functools import partial
from types import SimpleNamespace
from uuid import uuid7

import pytest
import time_machine
from django.conf import settings
from django.contrib.auth.models import Permission
from django.db import connection
from hypothesis import settings as hypothesis_settings

from django_ticker import signals
from django_ticker.registry import registry
from tests.support.jobs import MONDAY
from tests.support.servers import SERVERS
from tests.support.workers import Workers, run_command

DATABASE = os.environ.get("TEST_DB", "sqlite")

hypothesis_settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Deselect the tests whose `only_on` marker excludes `TEST_DB`."""
    for item in list(items):
        if (marker := item.get_closest_marker("only_on")) and DATABASE not in marker.args:
            items.remove(item)
            config.hook.pytest_deselected(items=[item])


@pytest.fixture(scope="session")
def server():
    with SERVERS[DATABASE]() as running:
        yield running


@pytest.fixture(scope="session")
def django_db_modify_db_settings(server):
    database = settings.DATABASES["default"]
    database.update(server.settings)
    if DATABASE == "sqlite":
        database["TEST"]["NAME"] = database["NAME"]  # A file, which workers can share.
    connection.close()


@pytest.fixture(autouse=True)
def _test_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("TEST_DIRECTORY", str(tmp_path))


@pytest.fixture
def workers(transactional_db, tmp_path):
    workers = Workers(tmp_path)
    yield workers
    workers.close()


@pytest.fixture
def empty_database(transactional_db, tmp_path):
    """A second database on the same server, with no tables."""
    name = str(tmp_path / "blank.sqlite3") if DATABASE == "sqlite" else "blank"
    migrate = partial(run_command, tmp_path, "migrate", database={"NAME": name})
    with connection.cursor() as cursor:
        if DATABASE != "sqlite":
            cursor.execute("DROP DATABASE IF EXISTS blank")
            cursor.execute("CREATE DATABASE blank")
    return SimpleNamespace(settings={"NAME": name}, migrate=migrate)


@pytest.fixture(autouse=True)
def _isolated_registry(monkeypatch):
    """Restore the registry after each test."""
    for name in ("functions", "crons", "seeders", "problems", "deferred_checks"):
        monkeypatch.setattr(registry, name, getattr(registry, name).copy())


@pytest.fixture
def advance_clock():
    """Freeze the clock, and yield a function that advances it without running jobs or crons."""
    with time_machine.travel(MONDAY.timestamp(), tick=False) as clock:
        yield lambda **duration: clock.shift(timedelta(**duration))


@pytest.fixture
def captured_signals():
    """The signals sent, as (name, details)."""
    sent = []
    names = [name for name in vars(signals) if name.startswith(("ticker_", "cron_"))]
    receivers = {name: lambda name=name, **details: sent.append((name, details)) for name in names}
    for name, receiver in receivers.items():
        getattr(signals, name).connect(receiver)
    yield sent
    for name, receiver in receivers.items():
        getattr(signals, name).disconnect(receiver)


@pytest.fixture
def log_in(client, django_user_model):
    """Return a function that logs the client in as a new user with the given permissions."""

    def log_in_user(*codenames, is_staff=True):
        user = django_user_model.objects.create(username=uuid7().hex, is_staff=is_staff)
        user.user_permissions.set(Permission.objects.filter(codename__in=codenames))
        client.force_login(user)
        return client

    return log_in_user
