"""The `django.tasks` backend, tested against Django's documented behavior."""

import pickle
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest
from asgiref.sync import async_to_sync
from django.db import transaction
from django.tasks import TaskResultStatus, default_task_backend, signals, task, task_backends
from django.tasks.exceptions import InvalidTask, TaskResultDoesNotExist, TaskResultMismatch
from django.utils import timezone

from django_ticker import Status, TickerValidationError, schedule
from django_ticker.models import Job
from django_ticker.testing import run_due, virtual_time
from tests.project.app import tasks, tickers
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.jobs import MONDAY, drain_jobs, reload_instance
from tests.support.waiting import wait_until

pytestmark = pytest.mark.django_db


def run_nightly():
    return "ran"


def test_refresh_updates_a_result():
    result = tasks.add_numbers.enqueue(1, 2, 3)
    assert (result.status, result.attempts, result.started_at) == (TaskResultStatus.READY, 0, None)
    with pytest.raises(ValueError, match="not finished"):
        _ = result.return_value

    run_due()
    assert result.status == TaskResultStatus.READY
    result.refresh()

    assert (result.status, result.return_value, result.attempts) == (
        TaskResultStatus.SUCCESSFUL,
        6,
        1,
    )
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert not Job.objects.get().attempt_logs.exists()


def test_get_result():
    result = tasks.add_numbers.enqueue(1, b=2)

    stored = tasks.add_numbers.get_result(result.id)

    assert (stored.args, stored.kwargs, stored.task, stored.backend) == (
        [1],
        {"b": 2},
        tasks.add_numbers,
        "default",
    )
    with pytest.raises(TaskResultMismatch):
        tasks.convert_to_upper.get_result(result.id)
    for result_id in ("nonsense", tickers.noop.enqueue().pk):
        with pytest.raises(TaskResultDoesNotExist):
            default_task_backend.get_result(result_id)


def test_defer_async_get_result_and_priority(advance_clock):
    deferred_task = tasks.convert_to_upper.using(
        priority=10, run_after=timezone.now() + timedelta(hours=1)
    )
    result = async_to_sync(deferred_task.aenqueue)("a")

    job = Job.objects.get()
    assert (job.priority, job.queue_name, tasks.convert_to_upper.priority, run_due()) == (
        10,
        "emails",
        2,
        [],
    )
    advance_clock(hours=1)
    run_due()
    async_to_sync(result.arefresh)()
    assert result.return_value == "A"
    flags = ("defer", "async_task", "get_result", "priority")
    assert all(getattr(default_task_backend, f"supports_{flag}") for flag in flags)


def test_arguments_make_a_round_trip_through_json():
    with pytest.raises(TypeError):
        tasks.add_numbers.enqueue(datetime.now(UTC))
    result = tasks.double_dictionary.enqueue((1, 2, 3))

    drain_jobs()
    result.refresh()

    assert result.status == TaskResultStatus.FAILED
    assert result.errors[0].exception_class is TypeError
    assert "unhashable" in result.errors[0].traceback


def test_task_context_and_ticker_options():
    result = tasks.succeed_on_third_attempt.enqueue()

    drain_jobs()
    result.refresh()

    assert (result.return_value, result.attempts) == ([result.id, 2], 3)


def test_a_rollback_leaves_no_task():
    with transaction.atomic():
        tasks.add_numbers.enqueue(1)
        transaction.set_rollback(True)

    assert not Job.objects.exists()


def test_djangos_three_signals(request):
    received = []

    def record_signal(signal, sender, task_result):
        received.append((signal, sender.__name__, task_result.status, task_result.args))

    task_signals = (signals.task_enqueued, signals.task_started, signals.task_finished)
    for signal in task_signals:
        signal.connect(record_signal)
        request.addfinalizer(partial(signal.disconnect, record_signal))
    for function in (tasks.add_numbers, tasks.double_dictionary):
        function.enqueue([] if function is tasks.double_dictionary else 1)
        drain_jobs()

    assert [entry[0] for entry in received] == list(task_signals) * 2
    assert [entry[2] for entry in received] == [
        "READY",
        "RUNNING",
        "SUCCESSFUL",
        "READY",
        "RUNNING",
        "FAILED",
    ]
    assert received[2][1:] == ("TickerBackend", "SUCCESSFUL", [1])


def test_tasks_can_be_crons():
    task(cron="@daily")(run_nightly)
    schedule.add("sum", tasks.add_numbers, {"a": 4}).repeat("0 1 * * *")

    with virtual_time(MONDAY) as time:
        assert [job.return_value for job in time.advance(timedelta(days=1))] == ["ran", 4]


def test_a_task_keeps_its_options_through_copies():
    assert pickle.loads(pickle.dumps(tasks.exceed_timeout.using(priority=1))).options == {
        "timeout": 0.2
    }
    with pytest.raises(TickerValidationError, match="retries"):
        task(retrys=1)(run_nightly)
    with pytest.raises(InvalidTask):
        tasks.add_numbers.using(priority=101)


@pytest.mark.parametrize("path", ["tests.project.app.tasks.run_undecorated", "os.getpid", "this.s"])
def test_only_real_tasks_are_resolved_by_path(path, capsys):
    job = Job.objects.create(function=path)

    assert run_due() == []
    assert reload_instance(job).status == Status.SCHEDULED
    assert capsys.readouterr().out == ""


def test_in_a_real_worker(workers):
    from tests.project.hidden_tasks import run_hidden_task

    results = [
        run_hidden_task.enqueue(),
        tasks.convert_to_upper.enqueue("a"),
        tasks.succeed_on_third_attempt.enqueue(),
        tasks.exceed_timeout.enqueue(),
    ]
    workers.start()

    wait_until(lambda: all(result.refresh() or result.is_finished for result in results))

    assert [result.return_value for result in results[:3]] == ["found", "A", [results[2].id, 2]]
    assert issubclass(results[3].errors[0].exception_class, TimeoutError)


def test_a_task_sends_mail(mailoutbox):
    result = tasks.send_notification.enqueue(addresses=["a@example.com"], subject="Hello")
    assert mailoutbox == []

    run_due()

    assert [(mail.to, mail.subject) for mail in mailoutbox] == [(["a@example.com"], "Hello")]
    assert len(result.id) < 64
    assert async_to_sync(tasks.send_notification.aget_result)(result.id).return_value == 1
    assert async_to_sync(default_task_backend.aget_result)(result.id).return_value == 1


def test_other_backends_can_be_configured_too(settings):
    settings.TASKS = settings.TASKS | {
        "second": settings.TASKS["default"],
        "immediate": {"BACKEND": "django.tasks.backends.immediate.ImmediateBackend"},
        "dummy": {"BACKEND": "django.tasks.backends.dummy.DummyBackend"},
    }

    results = {
        alias: tasks.add_numbers.using(backend=alias).enqueue(1, 2) for alias in settings.TASKS
    }

    assert results["immediate"].return_value == 3
    assert len(task_backends["dummy"].results) == 1
    assert [job.return_value for job in run_due()] == [3, 3]
    stored = task_backends["second"].get_result(results["second"].id)
    assert (stored.backend, stored.return_value) == ("second", 3)


def test_a_failed_task_has_an_error_and_no_return_value():
    result = tasks.read_note.enqueue("missing")

    drain_jobs()
    result.refresh()

    (error,) = result.errors
    assert error.exception_class is Note.DoesNotExist
    assert "in read_note" in error.traceback
    with pytest.raises(ValueError, match="failed"):
        _ = result.return_value


def test_a_running_task_has_status_running(workers):
    workers.start()
    result = tasks.wait_for_gate.enqueue()

    wait_until(lambda: result.refresh() or result.status == TaskResultStatus.RUNNING)
    with pytest.raises(ValueError, match="not finished"):
        _ = result.return_value
    event_log.open_gate()
    wait_until(lambda: result.refresh() or result.is_finished)

    assert (result.return_value, result.attempts, len(result.worker_ids)) == (42, 1, 1)


def test_a_task_sees_what_its_transaction_wrote(workers):
    workers.start().wait_until_registered()

    with transaction.atomic():
        tasks.read_note.enqueue("a")
        transaction.on_commit(partial(tasks.read_note.enqueue, text="a"))
        note = Note.objects.create(text="a")

    wait_until(lambda: all(job.is_finished for job in Job.objects.all()))
    assert [job.return_value for job in Job.objects.all()] == [note.pk] * 2


def test_arguments_nested_past_pythons_stack_name_the_limit():
    nested = []
    for _ in range(5000):
        nested = [nested]

    with pytest.raises(TickerValidationError, match="100 deep"):
        tasks.add_numbers.enqueue(nested, 1)


def test_running_task_has_its_enqueued_options(request):
    started = []

    def record_task(task_result, **kwargs):
        started.append(task_result.task)

    signals.task_started.connect(record_task)
    request.addfinalizer(partial(signals.task_started.disconnect, record_task))
    run_after = timezone.now() - timedelta(hours=1)
    configured_task = tasks.add_numbers.using(priority=7, queue_name="other", run_after=run_after)
    result = configured_task.enqueue(1)

    run_due()

    assert started == [configured_task]
    assert tasks.add_numbers.get_result(result.id).task == configured_task
