"""The Django project for django-ticker and for the peers that use Django."""

import json
import os

from example_project.settings import MIDDLEWARE, STATIC_URL, TEMPLATES  # noqa: F401

APP = os.environ.get("BENCH_APP", "django_ticker")
BACKENDS = {
    "django_ticker": "django_ticker.tasks.TickerBackend",
    "django_ox": "django_ox.backend.OxBackend",
    "django_tasks_db": "django_tasks_db.DatabaseBackend",
}

SECRET_KEY = "benchmarks"
TIME_ZONE = "UTC"
INSTALLED_APPS = ["benchmarks.project"]
DATABASES = {"default": json.loads(os.environ["BENCH_DATABASE"])}
TICKER = json.loads(os.environ.get("BENCH_TICKER", "{}"))
LOGGING = {
    "version": 1,
    "disable_existing_loggers": False,
    "formatters": {"line": {"format": "%(asctime)s %(levelname)s %(name)s: %(message)s"}},
    "handlers": {"stderr": {"class": "logging.StreamHandler", "formatter": "line"}},
    "loggers": {"benchmarks.jobs": {"handlers": ["stderr"], "level": "INFO", "propagate": False}},
}

if APP:
    INSTALLED_APPS.insert(0, APP)
    TASKS = {"default": {"BACKEND": BACKENDS[APP]}}

if "BENCH_WEB" in os.environ:
    ALLOWED_HOSTS = ["testserver"]
    ROOT_URLCONF = "tests.project.urls"
    INSTALLED_APPS += [
        f"django.contrib.{name}"
        for name in ("admin", "auth", "contenttypes", "messages", "sessions")
    ]
