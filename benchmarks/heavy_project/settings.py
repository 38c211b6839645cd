"""A Django project that is slow to start and large, and has a timeout on every job."""

import json
import os

from benchmarks.project.settings import DATABASES, SECRET_KEY, TIME_ZONE  # noqa: F401

INSTALLED_APPS = ["django_ticker", "benchmarks.heavy_project"]
TELEMETRY = json.loads(os.environ["BENCH_TELEMETRY"])

if "OpenTelemetry" in TELEMETRY:
    TICKER = {"MIDDLEWARE": ["django_ticker.contrib.opentelemetry.OpenTelemetryMiddleware"]}
