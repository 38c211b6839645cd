"""Initializes Sentry and OpenTelemetry as a project would. No data leaves the machine."""

import os


def initialize_sentry():
    import sentry_sdk

    # An empty http_proxy stops the SDK from using a proxy from the environment.
    sentry_sdk.init(dsn=os.environ["BENCH_SENTRY_DSN"], http_proxy="")


def initialize_opentelemetry():
    from opentelemetry import trace
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter, SpanExportResult

    class NoOpExporter(SpanExporter):
        def export(self, spans):
            return SpanExportResult.SUCCESS

    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(NoOpExporter()))
    trace.set_tracer_provider(provider)


INITIALIZERS = {"Sentry": initialize_sentry, "OpenTelemetry": initialize_opentelemetry}
