"""Startup and `manage.py test` in a project that has installed the app."""

import json

import pytest
from django.db import transaction

from tests.support.workers import run_command

APPS = ["django.contrib.contenttypes", "django.contrib.auth", "django_ticker", "shop"]
PROJECT = {"INSTALLED_APPS": APPS, "ROOT_URLCONF": None, "MIDDLEWARE": []}

CRON = """
from django_ticker import schedule
schedule.add("nightly", print).repeat("@daily")
"""

TESTS = """
from django.contrib.auth.models import User
from django.test import TestCase
from django_ticker.models import CronTicker

class First(TestCase):
    def test_tables(self):
        self.assertEqual((User.objects.count(), CronTicker.objects.get().name), (0, "nightly"))

class Second(First):
    pass
"""

TRANSACTION_TESTS = """
from django.test import TransactionTestCase
from django_ticker.models import CronTicker

class First(TransactionTestCase):
    def test_cron(self):
        self.assertEqual(CronTicker.objects.get().name, "nightly")

class Second(First):
    serialized_rollback = True

class Third(Second):
    pass
"""

MODELS = """
from django.db import models

class Subscription(models.Model):
    cron = models.ForeignKey("django_ticker.CronTicker", models.CASCADE, related_name="+")
"""

LOAD_CRON_UNDER_NEW_ID = """
import pathlib, uuid
from django.core import management, serializers
cron = CronTicker.objects.get()
Subscription.objects.create(cron=cron)
cron.pk = uuid.uuid7()
pathlib.Path({path!r}).write_text(serializers.serialize("json", [cron]))
management.call_command("loaddata", {path!r}, verbosity=0)
print(Subscription.objects.get().cron_id == CronTicker.objects.get().pk == cron.pk)
"""


@pytest.fixture
def write_app(tmp_path):
    def write_modules(**sources):
        (tmp_path / "shop").mkdir()
        for name, source in {"__init__": "", **sources}.items():
            (tmp_path / "shop" / f"{name}.py").write_text(source)

    return write_modules


@pytest.fixture
def run_project_tests(empty_database, tmp_path):
    def run_tests(*arguments, test_settings=None, **settings):
        name = empty_database.settings["NAME"] + "_test"
        database = empty_database.settings | {"TEST": {"NAME": name} | (test_settings or {})}
        arguments = ("test", "shop", "--noinput", *arguments)
        return run_command(tmp_path, *arguments, database=database, **PROJECT | settings).stderr

    return run_tests


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize("flags", [[], ["--keepdb"]])
def test_parallel_tests_with_a_database_file(write_app, run_project_tests, flags):
    write_app(tickers=CRON, tests=TESTS)

    assert "Ran 2 tests" in run_project_tests("--parallel=2", *flags)


def test_a_test_database_without_migrations(write_app, run_project_tests):
    write_app(tickers=CRON, tests=TESTS)

    assert "Ran 2 tests" in run_project_tests(test_settings={"MIGRATE": False})


def test_serialized_rollback_after_a_flush(write_app, run_project_tests):
    write_app(tickers=CRON, tests=TRANSACTION_TESTS)

    assert "Ran 3 tests" in run_project_tests(INSTALLED_APPS=["django_ticker", "shop"])


@pytest.mark.only_on("sqlite")
@pytest.mark.parametrize(
    ("statement", "error"),
    [("import absent_celery", "No module named 'absent_celery'"), ("1 / 0", "ZeroDivisionError")],
)
def test_a_tasks_module_that_fails_to_import(
    transactional_db, write_app, tmp_path, statement, error
):
    declaration = "from django.tasks import task\n@task(cron='@daily')\ndef report(): ...\n"
    write_app(tasks=declaration + statement)
    project = PROJECT | {"INSTALLED_APPS": [*APPS, "tests.project.app"]}
    code = (
        "import json; from django_ticker.registry import registry;"
        "print(json.dumps([*registry.functions, *registry.crons]))"
    )

    warning = run_command(tmp_path, "check", **project).stderr
    names = json.loads(run_command(tmp_path, "shell", "-v0", "-c", code, **project).stdout)

    assert "django_ticker.W001) Importing shop.tasks raised" in warning
    assert error in warning
    assert "shop.tasks.report" not in names
    assert any(name.startswith("tests.project.app.tasks.") for name in names)


@pytest.mark.only_on("sqlite")
def test_system_checks_do_not_need_the_write_lock(transactional_db, tmp_path):
    with transaction.atomic():
        output = run_command(tmp_path, "check", database={"OPTIONS": {"timeout": 0}}).stdout

    assert "no issues" in output


def test_foreign_keys_are_updated_when_a_fixture_replaces_a_cron(
    write_app, empty_database, tmp_path
):
    write_app(tickers=CRON, models=MODELS)
    project = PROJECT | {"database": empty_database.settings}
    run_command(tmp_path, "makemigrations", "shop", **project)
    run_command(tmp_path, "migrate", **project)
    code = LOAD_CRON_UNDER_NEW_ID.format(path=str(tmp_path / "cron.json"))

    assert run_command(tmp_path, "shell", "-v0", "-c", code, **project).stdout == "True\n"
