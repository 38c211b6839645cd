"""Concurrent writes inside callers' transactions, where a deadlock cannot be retried."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from functools import partial
from random import Random
from threading import Barrier

import pytest
from django.db import OperationalError, connection, transaction
from django.db.models import Count

from django_ticker import Status, clock
from django_ticker.jobs import retention
from django_ticker.jobs.retention import prune_history
from django_ticker.models import Job
from tests.project.app.tickers import noop
from tests.support.jobs import MONDAY, make_cron
from tests.support.waiting import wait_until

pytestmark = [
    pytest.mark.only_on("postgresql", "mariadb"),
    pytest.mark.django_db(transaction=True),
]

ENQUEUES_PER_THREAD = int(os.environ.get("TEST_KEYED_ENQUEUES", "150"))


def run_concurrently(*functions):
    """Call each function on its own connection, starting together. Returns their results."""
    barrier = Barrier(len(functions))

    def run_after_barrier(function):
        with closing(connection):
            connection.ensure_connection()
            barrier.wait(30)
            return function()

    with ThreadPoolExecutor(len(functions)) as threads:
        return list(threads.map(run_after_barrier, functions))


@pytest.mark.parametrize("method", ["enqueue", "batch"])
def test_enqueues_on_hot_keys_do_not_deadlock(method):
    steps = [noop.using(key=key).step() for key in range(4)]
    noop.enqueue_many(steps)

    def enqueue_repeatedly(seed):
        random, errors = Random(seed), []
        for _ in range(ENQUEUES_PER_THREAD):
            try:
                with transaction.atomic():
                    jobs = noop.enqueue_many(random.sample(steps, 2 if method == "batch" else 1))
            except OperationalError as error:
                errors.append(error)
                continue
            # As a worker would, so that most enqueues take the key from a finished job.
            for job in jobs:
                Job.objects.filter(pk=job.pk).update_unchecked(
                    status=Status.SUCCEEDED, started_at=clock.now(), finished_at=clock.now()
                )
        return errors

    errors = run_concurrently(*(partial(enqueue_repeatedly, seed) for seed in range(4)))

    assert sum(map(len, errors)) == 0
    assert Job.objects.count() > ENQUEUES_PER_THREAD
    holders = Job.objects.exclude(key_hash=None).values_list("key").annotate(count=Count("*"))
    assert dict(holders) == dict.fromkeys("0123", 1)


@pytest.mark.parametrize("operation", ["delete", "prune"])
def test_deleting_a_cron_does_not_deadlock_with_a_write_to_its_occurrence(operation, monkeypatch):
    monkeypatch.setattr(retention, "KEPT_OCCURRENCES", 1)
    cron = make_cron()
    occurrence, latest = cron.run_now(), cron.run_now()
    for days, job in enumerate([occurrence, latest]):
        job.cancel()
        Job.objects.filter(pk=job.pk).update_unchecked(scheduled_for=MONDAY + timedelta(days))
    writes = {
        "delete": occurrence.delete,
        "prune": lambda: sum(prune_history(clock.now() + timedelta(days=100))),
    }

    def delete_cron():
        with closing(connection), transaction.atomic():
            return cron.delete()

    def write_after_cron_delete_blocks(execute, sql, *args):
        """Starts the cron's deletion as soon as `operation` has locked the occurrence."""
        result = execute(sql, *args)
        if not deletions and re.search("FROM .django_ticker_job.*FOR (NO KEY )?UPDATE", sql):
            deletions.append(thread.submit(delete_cron))
            # InnoDB refreshes its lock tables only after 0.1 s without a read.
            wait_until(lambda: monitor.submit(count_lock_waits).result(), interval=0.15)
        return result

    deletions = []
    with ThreadPoolExecutor(1) as thread, ThreadPoolExecutor(1) as monitor:
        with transaction.atomic(), connection.execute_wrapper(write_after_cron_delete_blocks):
            writes[operation]()
        assert deletions[0].result() == (1, {"django_ticker.CronTicker": 1})

    assert not Job.objects.filter(cron_ticker__isnull=False).exists()


def count_lock_waits():
    queries = {
        "postgresql": "SELECT COUNT(*) FROM pg_locks WHERE NOT granted",
        "mysql": "SELECT COUNT(*) FROM information_schema.innodb_lock_waits",
    }
    with closing(connection), connection.cursor() as cursor:
        cursor.execute(queries[connection.vendor])
        return cursor.fetchone()[0]


@pytest.mark.only_on("mariadb")
def test_no_secondary_index_can_serve_a_lookup_by_id():
    with connection.cursor() as cursor:
        constraints = connection.introspection.get_constraints(cursor, Job._meta.db_table)

    assert [name for name, each in constraints.items() if each["columns"][0] == "id"] == ["PRIMARY"]
