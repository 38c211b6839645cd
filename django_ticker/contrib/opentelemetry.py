"""OpenTelemetry tracing of jobs."""

from collections.abc import Iterator
from contextlib import contextmanager

from opentelemetry import propagate, trace
from opentelemetry.context import Context

from django_ticker.exceptions import Skip, Snooze
from django_ticker.models import Job

_METADATA_KEY = "opentelemetry"

tracer = trace.get_tracer("django_ticker")


class OpenTelemetryMiddleware:
    """Creates a span for each attempt. Add its dotted path to `TICKER["MIDDLEWARE"]`.

    The span that enqueued the job is a link, not a parent, because the job may run days later.
    """

    def on_enqueue(self, job: Job) -> None:
        carrier: dict[str, str] = {}
        propagate.inject(carrier)
        carrier.pop("baggage", None)  # Baggage may hold personal data, and is not read here.
        if carrier:
            job.metadata[_METADATA_KEY] = carrier

    @contextmanager
    def around(self, job: Job) -> Iterator[None]:
        origin = trace.get_current_span(propagate.extract(job.metadata.get(_METADATA_KEY, {})))
        links = [trace.Link(context)] if (context := origin.get_span_context()).is_valid else []
        attributes: dict[str, str | int] = {
            "messaging.system": "django_ticker",
            "messaging.operation.type": "process",
            "messaging.destination.name": job.queue_name or "",
            "messaging.message.id": str(job.pk),
            "django_ticker.retry_count": job.retry_count,
        }
        with tracer.start_as_current_span(
            job.function,
            Context(),
            trace.SpanKind.CONSUMER,
            attributes,
            links,
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            try:
                yield
            except Skip, Snooze:
                raise
            except Exception as error:
                span.record_exception(error)
                span.set_status(trace.StatusCode.ERROR, type(error).__name__)
                raise
