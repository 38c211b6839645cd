import pytest
from django.contrib.admin.models import LogEntry

from django_ticker import Status
from django_ticker.models import CronTicker, Gate, Job
from django_ticker.monitoring import pagination
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.project.app.models import Bookmark
from tests.support.admin import CRONS, HOME, JOBS, get_change_url
from tests.support.jobs import claim_next_job, make_cron, reload_instance

pytestmark = pytest.mark.django_db


def run_action(client, url, action, rows, **extra):
    data = {"action": action, "_selected_action": [row.pk for row in rows], **extra}
    response = client.post(url, data, follow=True)
    return [str(message) for message in response.context["messages"]]


def test_an_action_reports_changed_and_rejected_rows_and_is_logged(admin_client):
    finished = tickers.noop.enqueue()
    run_due()
    ready = tickers.noop.enqueue_many([{}] * 2)

    messages = run_action(admin_client, JOBS, "cancel", [finished, *ready])

    assert messages == ["Cancel: done for 2.", "Left 1 unchanged: The job has finished already."]
    assert sorted(LogEntry.objects.values_list("object_id", "change_message")) == [
        (str(job.pk), "Cancel") for job in ready
    ]


def test_select_all_includes_rows_beyond_the_displayed_count(admin_client, monkeypatch):
    monkeypatch.setattr(pagination, "SAMPLE_SIZE", 100)
    jobs = tickers.noop.enqueue_many([{}] * 2500)
    other = tickers.echo.enqueue()
    url = f"{JOBS}?function=noop"
    assert "Select all 100+ time tickers" in admin_client.get(url).text

    assert run_action(admin_client, url, "cancel", jobs[:1], select_across=1) == [
        "Cancel: done for 2500."
    ]
    assert run_action(
        admin_client, url, "delete_selected", jobs[:1], select_across=1, confirmed=1
    ) == ["Delete: done for 2500."]
    assert list(Job.objects.all()) == [other]


def test_delete_skips_running_and_referenced_jobs(log_in):
    running, protected, cascading, deletable = tickers.noop.enqueue_many([{}] * 4)
    claim_next_job()
    Bookmark.objects.create(ticker=protected, job=cascading)
    client = log_in("view_timeticker", "delete_timeticker")

    messages = run_action(
        client, JOBS, "delete_selected", [running, protected, cascading, deletable], confirmed=1
    )

    assert (messages[0], len(messages)) == ("Delete: done for 1.", 4)
    assert set(Job.objects.all()) == {running, protected, cascading}


def test_cron_actions(advance_clock, admin_client):
    cron = make_cron("@hourly", overlap="skip")
    period = {"start_0": "2030-01-07", "start_1": "00:00", "end_0": "2030-01-07", "end_1": "02:00"}

    assert (
        "Up to and including"
        in admin_client.post(CRONS, {"action": "backfill", "_selected_action": cron.pk}).text
    )
    run_action(admin_client, CRONS, "backfill", [cron], confirmed=1, **period)
    assert cron.occurrences.count() == 3
    assert "can't overlap" in run_action(admin_client, CRONS, "run_cron_now", [cron])[1]
    run_action(admin_client, CRONS, "pause", [cron])
    assert not reload_instance(cron).is_enabled
    admin_client.post(get_change_url(cron).replace("change", "delete"), {"confirmed": 1})
    assert not CronTicker.objects.exists()


def test_pausing_a_queue(admin_client):
    job = tickers.noop.enqueue()
    admin_client.get(f"{HOME}gate/")

    run_action(
        admin_client, f"{HOME}gate/", "pause", Gate.objects.filter(scope="queue", name="default")
    )

    assert (run_due(), reload_instance(job).status) == ([], Status.READY)
    assert "Queue default is paused" in admin_client.get(HOME).text
