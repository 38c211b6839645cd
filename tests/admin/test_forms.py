import html
import re

import pytest

from django_ticker import schedule
from django_ticker.models import CronTicker, Job
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.support.admin import CRONS, JOBS, get_change_url
from tests.support.jobs import claim_next_job, make_cron, reload_instance

pytestmark = pytest.mark.django_db


def get_form_data(response):
    """Return the POST data that a browser would submit for the form in `response`."""
    form = response.context["adminform"].form
    inputs = re.findall(
        r'<input type="(?:hidden|text|number)" name="([\w-]+)"(?: value="([^"]*)")?', response.text
    )
    data = {name: html.unescape(value) for name, value in inputs if name != "_selected_action"}
    others = {
        field.name: field.value()
        for field in form
        if field.widget_type in ("select", "textarea", "checkbox")
    }
    return data | {name: value for name, value in others.items() if value} | {"_save": "Save"}


def test_adding_a_job_with_children(admin_client):
    data = {
        "function": "echo",
        "arguments": '{"value": 1}',
        "timeout": "1h 30m",
        "retry_intervals": "30, 5m",
    }
    data |= {"children-TOTAL_FORMS": 1, "children-INITIAL_FORMS": 0}
    data |= {"children-0-function": "pass-on", "children-0-run_condition": "on_any_completed"}

    assert admin_client.post(f"{JOBS}add/", data).status_code == 302

    parent, child = run_due()
    assert (parent.timeout.seconds, parent.retry_intervals, child.return_value) == (
        5400,
        [30, 300],
        1,
    )


@pytest.mark.parametrize(
    ("url", "data"),
    [
        (JOBS, {"function": "os.system"}),
        (JOBS, {"arguments": "{n: 1}"}),
        (JOBS, {"arguments": '{"n": "one"}'}),
        (JOBS, {"arguments": '{"n": "\\ud800"}'}),
        (JOBS, {"arguments": "[" * 500_000}),
        (JOBS, {"priority": 10**30}),
        (JOBS, {"timeout": "1e999"}),
        (JOBS, {"retry_intervals": "soon"}),
        (JOBS, {"description": "a\0"}),
        (CRONS, {"expression": "0 22-2 * * *"}),
        (CRONS, {"time_zone": "Mars"}),
        (CRONS, {"name": "taken"}),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_an_error_is_shown_on_its_field(admin_client, url, data):
    make_cron(name="taken")

    response = admin_client.post(f"{url}add/", {"function": "noop", "expression": "@daily"} | data)

    assert list(response.context["adminform"].form.errors) == list(data)


def test_a_taken_key_is_an_error_on_its_field(admin_client):
    tickers.noop.using(key="k").enqueue()

    response = admin_client.post(f"{JOBS}add/", {"function": "noop", "key": "k"})

    assert list(response.context["adminform"].form.errors) == ["key"]


@pytest.mark.parametrize("has_ended", [False, True])
def test_saving_a_concurrently_claimed_job_is_rejected(admin_client, has_ended):
    job = tickers.finish_with.using(retries=1).enqueue("failed")
    data = get_form_data(admin_client.get(get_change_url(job)))
    finish = claim_next_job()
    if has_ended:
        finish()

    response = admin_client.post(get_change_url(job), data | {"priority": 9}, follow=True)

    assert "Nothing was saved" in response.text
    assert reload_instance(job).priority == 0


def test_saving_a_job_preserves_unedited_fields(admin_client):
    job = tickers.echo.using(run_after=3600.123456, timeout=0.5, retry_intervals=[1]).enqueue(
        {"a": [1]}
    )
    before = Job.objects.values().get()

    admin_client.post(
        get_change_url(job), get_form_data(admin_client.get(get_change_url(job))) | {"priority": 9}
    )

    assert Job.objects.values().get() == before | {"priority": 9}


def test_a_stale_cron_form_preserves_deployed_values_and_its_edit_can_be_reset(admin_client):
    schedule.add("report", tickers.noop).repeat("@daily")
    admin_client.get(CRONS)
    cron = CronTicker.objects.get()
    data = get_form_data(admin_client.get(get_change_url(cron)))
    CronTicker.objects.update_unchecked(retries=4, declaration=cron.declaration | {"retries": 4})

    admin_client.post(get_change_url(cron), data | {"expression": "@hourly"})

    assert (reload_instance(cron).retries, cron.edited_fields) == (4, ["expression"])
    assert "Differences from the code" in admin_client.get(get_change_url(cron)).text
    admin_client.post(
        get_change_url(cron), {"CHANGE_FORM-action": "reset_to_code", "_selected_action": cron.pk}
    )
    assert reload_instance(cron).expression == "@daily"


def test_a_key_can_replace_its_holder(admin_client):
    new = {"function": "echo", "key": "k", "on_conflict": "replace"}

    for value in (1, 2):
        response = admin_client.post(f"{JOBS}add/", new | {"arguments": f'{{"value": {value}}}'})
        assert response.status_code == 302

    assert [job.return_value for job in run_due()] == [2]


@pytest.mark.parametrize("on_conflict", ["keep", "replace"])
def test_a_key_can_be_held_past_its_run(advance_clock, admin_client, on_conflict):
    new = {"function": "noop", "key": "k", "unique_for": "1h", "on_conflict": on_conflict}
    admin_client.post(f"{JOBS}add/", new)
    run_due()

    assert "holds this key" in admin_client.post(f"{JOBS}add/", new).text
    advance_clock(hours=2)
    admin_client.post(f"{JOBS}add/", new)

    assert Job.objects.count() == 2


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"unique_for": "1h"}, "need a key"),
        ({"on_conflict": "replace"}, "need a key"),
        ({"key": "k", "unique_for": "soon"}, "soon"),
        (
            {"key": "k", "on_conflict": "replace", "children-0-function": "noop"}
            | {"children-TOTAL_FORMS": 1, "children-INITIAL_FORMS": 0},
            "would replace only",
        ),
    ],
)
def test_incompatible_key_options_are_rejected(admin_client, data, message):
    response = admin_client.post(f"{JOBS}add/", {"function": "noop"} | data)

    assert message in str(response.context["errors"])
    assert not Job.objects.exists()


def test_replacing_needs_the_permission_to_change(log_in):
    job, client = tickers.echo.using(key="k").enqueue(1), log_in("add_timeticker")

    assert "on_conflict" not in client.get(f"{JOBS}add/").text
    new = {"function": "echo", "key": "k", "on_conflict": "replace"}
    assert client.post(f"{JOBS}add/", new).status_code == 403
    assert reload_instance(job).arguments == {"value": 1}
