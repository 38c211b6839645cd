"""`TEST_DB` selects the database. `TEST_SETTINGS` carries overrides to a worker's process."""

import json
import os

from example_project.settings import INSTALLED_APPS as _EXAMPLE_APPS
from example_project.settings import MAILERS, MIDDLEWARE, SECURE_CSP, STATIC_URL, TEMPLATES  # noqa: F401

SECRET_KEY = "tests"
TIME_ZONE = "Europe/Berlin"
ROOT_URLCONF = "tests.project.urls"
PASSWORD_HASHERS = ["django.contrib.auth.hashers.MD5PasswordHasher"]
INSTALLED_APPS = [app for app in _EXAMPLE_APPS if app != "example_project.shop"]
INSTALLED_APPS += ["tests.project.app"]
TASKS = {"default": {"BACKEND": "django_ticker.tasks.TickerBackend"}}

_ENGINES = {"sqlite": "sqlite3", "postgresql": "postgresql", "mariadb": "mysql"}
_ENGINE = _ENGINES[os.environ.get("TEST_DB", "sqlite")]
DATABASES = {"default": {"ENGINE": f"django.db.backends.{_ENGINE}", "NAME": "unset"}}

globals().update(json.loads(os.environ.get("TEST_SETTINGS", "{}")))
