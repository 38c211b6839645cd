"""`task_finished` follows the commit of the outcome."""

from datetime import UTC, datetime

import pytest
from django.tasks.signals import task_finished

from django_ticker.jobs.events import is_signal_connected
from django_ticker.testing import run_due
from tests.project.app import tasks, tickers
from tests.project.task_receivers import record_result
from tests.support import event_log

pytestmark = pytest.mark.django_db

RUN_AFTER = datetime(2020, 1, 2, 3, 4, 5, 678, tzinfo=UTC)
EXPECTED = [["SUCCESSFUL", value, 7, "other", RUN_AFTER.timestamp()] for value in (3, 3, "A", "A")]


def enqueue_tasks():
    options = {"priority": 7, "queue_name": "other", "run_after": RUN_AFTER}
    tasks.add_numbers.using(**options).enqueue(1, 2)
    tasks.convert_to_upper.using(**options).enqueue("a")
    tickers.noop.enqueue()


def get_recorded_results():
    return sorted(event_log.get_labels("task_finished"), key=str, reverse=True)


def test_receiver_reads_the_stored_result_inline(request):
    task_finished.connect(record_result)
    request.addfinalizer(lambda: task_finished.disconnect(record_result))
    enqueue_tasks()

    run_due()

    assert get_recorded_results() == EXPECTED


def test_receiver_reads_the_stored_result_in_a_worker(workers, tmp_path):
    (tmp_path / "connect_receiver.py").write_text(
        "from tests.project.task_receivers import connect_receiver\nconnect_receiver()"
    )
    enqueue_tasks()

    workers.run_once(TICKER={"MODULES": ["connect_receiver"]})

    assert get_recorded_results() == EXPECTED


def test_djangos_logging_receiver_alone_needs_no_event(caplog):
    tasks.add_numbers.enqueue(1)

    run_due()

    assert not is_signal_connected("ticker_finished")
    assert caplog.text.count("state=SUCCESSFUL") == 1
