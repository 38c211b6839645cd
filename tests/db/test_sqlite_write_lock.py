"""On SQLite, `atomic` jobs leave gaps for other writers."""

import fcntl
import os
from types import SimpleNamespace

import pytest
from django.db import connection, transaction

from django_ticker import Status
from django_ticker.db import sqlite_write_lock
from django_ticker.db.sqlite_write_lock import GAP_SECONDS, LOCK_FILE_SUFFIX, hold_write_lock
from tests.project import long_transactions
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.waiting import wait_for_status, wait_until

TICKER = {"MODULES": ["tests.project.long_transactions"]}
on_sqlite = pytest.mark.only_on("sqlite")


@pytest.fixture
def lock_path(tmp_path, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "NAME", tmp_path / "a b")
    return tmp_path / f"a b{LOCK_FILE_SUFFIX}"


def is_locked(path):
    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


@on_sqlite
@pytest.mark.parametrize(
    ("hold_seconds", "idle_seconds", "gap_count"),
    [(0.5, 0, 199), (0.11, 0, 49), (0.004, 0, 0), (0.5, 0.13, 0)],
)
def test_a_gap_follows_continuous_holding(
    lock_path, monkeypatch, hold_seconds, idle_seconds, gap_count
):
    gaps, elapsed = [], [1000]
    fake_time = SimpleNamespace(monotonic=lambda: sum(elapsed) + sum(gaps), sleep=gaps.append)
    monkeypatch.setattr(sqlite_write_lock, "time", fake_time)

    for _ in range(200):
        with hold_write_lock(connection):
            elapsed.append(hold_seconds)
        elapsed.append(idle_seconds)

    assert gaps == pytest.approx([GAP_SECONDS] * gap_count)


@on_sqlite
@pytest.mark.parametrize("is_uri", [False, True])
def test_it_unlocks_a_descriptor_that_was_duplicated(lock_path, monkeypatch, is_uri):
    if is_uri:
        connection.settings_dict["NAME"] = f"{connection.settings_dict['NAME'].as_uri()}?mode=rwc"
    duplicates, close = [], os.close
    monkeypatch.setattr(os, "close", duplicates.append)  # As if a forked child had it.

    with hold_write_lock(connection):
        assert is_locked(lock_path)

    assert not is_locked(lock_path)
    close(duplicates.pop())


@on_sqlite
@pytest.mark.parametrize("name", [":memory:", "file:shared?mode=memory", "missing/database"])
def test_it_does_nothing_without_a_database_directory(lock_path, monkeypatch, name):
    monkeypatch.chdir(lock_path.parent)
    connection.settings_dict["NAME"] = name

    with hold_write_lock(connection):
        assert not list(lock_path.parent.iterdir())


@on_sqlite
def test_it_does_nothing_without_fcntl(lock_path, monkeypatch):
    monkeypatch.setattr(sqlite_write_lock, "fcntl", None)

    with hold_write_lock(connection):
        assert not lock_path.exists()


@on_sqlite
def test_it_does_nothing_inside_a_transaction(db, lock_path):
    with transaction.atomic(), hold_write_lock(connection):
        assert not lock_path.exists()


@pytest.mark.only_on("postgresql", "mariadb")
def test_it_does_nothing_on_a_server(lock_path):
    with hold_write_lock(connection):
        assert not lock_path.exists()


@on_sqlite
def test_a_write_waits_for_few_of_two_workers_jobs(workers):
    for _ in range(2):
        workers.start("--threads", 2, TICKER=TICKER).wait_until_registered()
    long_transactions.hold_transaction.enqueue_many([{"seconds": 0.5}] * 100)

    for _ in range(8):
        start_count = len(event_log.read_events("start")) + 1
        wait_until(lambda expected=start_count: len(event_log.read_events("start")) >= expected)
        Note.objects.create(text="web")

        assert len(event_log.read_events("start")) - start_count <= 2


@on_sqlite
def test_an_on_commit_callback_delays_no_other_job(workers):
    workers.start(TICKER=TICKER)
    wait_for_status(long_transactions.wait_after_commit.enqueue(), Status.SUCCEEDED)

    wait_for_status(long_transactions.hold_transaction.enqueue(0), Status.SUCCEEDED)
