"""Middleware, OpenTelemetry and Prometheus."""

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import StatusCode
from prometheus_client.parser import text_string_to_metric_families

from django_ticker import Status, sequence, ticker_function, time_tickers
from django_ticker.contrib import opentelemetry
from django_ticker.models import Job, TimeTicker
from django_ticker.testing import run_due
from tests.project.app import tickers
from tests.project.middleware import tenant
from tests.support import event_log
from tests.support.jobs import MONDAY, drain_jobs, make_cron

pytestmark = pytest.mark.django_db


@pytest.fixture
def _tenant_middleware(settings):
    settings.TICKER = {"MIDDLEWARE": ["tests.project.middleware.TenantMiddleware"]}


@pytest.mark.usefixtures("_tenant_middleware")
def test_metadata_reaches_every_job_and_its_descendants():
    async def read_async():
        return tenant.get()

    readers = [ticker_function("sync")(lambda: tenant.get()), ticker_function("async")(read_async)]
    with tenant.set("acme"):
        sequence(tickers.fan_out.step(["a"]), *(reader.step() for reader in readers)).enqueue()
        readers[0].enqueue_many([{}])
        TimeTicker.objects.create(function="sync")
        time_tickers.add(TimeTicker(function="sync"))

    results = [job.return_value for job in run_due() if job.function in ("sync", "async")]

    assert results == ["acme"] * 5
    assert all(job.metadata == {"tenant": "acme"} for job in Job.objects.all())


@pytest.mark.usefixtures("_tenant_middleware")
def test_middleware_receives_an_error_but_cannot_suppress_it():
    tickers.finish_with.enqueue("failed")

    assert drain_jobs()[0].status == Status.FAILED
    assert event_log.get_labels("middleware") == ["It broke."]


def test_a_jobs_span_links_to_the_request_that_enqueued_it(settings, monkeypatch):
    settings.TICKER = {
        "MIDDLEWARE": ["django_ticker.contrib.opentelemetry.OpenTelemetryMiddleware"]
    }
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(opentelemetry, "tracer", tracer := provider.get_tracer("test"))
    with tracer.start_as_current_span("request"):
        sequence(tickers.async_echo.step(), tickers.finish_with.step("failed")).enqueue()

    drain_jobs()

    request, *jobs = exporter.get_finished_spans()
    assert [(span.name, span.status.status_code) for span in jobs] == [
        ("async-echo", StatusCode.UNSET),
        ("end-as", StatusCode.ERROR),
    ]
    assert {span.links[0].context.span_id for span in jobs} == {request.context.span_id}


def test_metrics(client, advance_clock):
    make_cron("@yearly", name='say "hi"').run_now()
    tickers.finish_with.enqueue("failed")
    advance_clock(seconds=2)
    drain_jobs()
    tickers.echo.using(queue_name="mail").enqueue_many([{}] * 3)
    advance_clock(seconds=10)

    text = client.get("/metrics/", headers={"Authorization": "Bearer scraper"}).text

    samples = {
        (sample.name.removeprefix("django_ticker_"), *sample.labels.values()): sample.value
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    }
    assert (
        samples.items()
        >= {
            ("backlog", "echo", "mail"): 3,
            ("oldest_wait_seconds", "echo", "mail"): 10,
            ("outcomes", "failed"): 1,
            ("lateness_seconds", "end-as", "0.5"): 2,
            ("duration_seconds", "end-as", "1"): 0,
            ("cron_last_success_timestamp_seconds", 'say "hi"'): MONDAY.timestamp() + 2,
        }.items()
    )


def test_metrics_require_a_token_or_a_permission(client, log_in):
    assert client.get("/metrics/", headers={"Authorization": "Bearer guess"}).status_code == 403
    assert log_in().get("/metrics/").status_code == 403
    assert log_in("view_worker").get("/metrics/").status_code == 200
