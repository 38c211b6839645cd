"""The API and the metrics under a project's own URLs, middleware and settings."""

import json

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.urls import include, path, re_path
from drf_spectacular.generators import SchemaGenerator
from rest_framework.throttling import BaseThrottle

from django_ticker.api.base import TickerViewSet
from django_ticker.contrib.prometheus import MetricsView
from django_ticker.models import Job
from tests.project.app import tickers
from tests.support.api import call_api
from tests.support.jobs import create_live_worker, make_cron
from tests.support.workers import run_command

pytestmark = pytest.mark.django_db

TOKEN = {"Authorization": "Bearer scraper"}
LIST_ROUTES = ("time-tickers", "cron-tickers", "occurrences", "functions", "workers", "gates")

urlpatterns = [
    path("api/<version>/ticker/", include("django_ticker.api.urls", namespace="versioned")),
    re_path(r"^tenants/(?P<pk>\d+)/", include("django_ticker.api.urls", namespace="nested")),
    path("<tenant>/metrics/", MetricsView.as_view(token="scraper")),
]


@pytest.mark.urls(__name__)
@pytest.mark.parametrize("prefix", ["/api/v1/ticker/", "/tenants/7/"])
def test_a_url_prefix_with_parameters(admin_client, settings, prefix):
    settings.REST_FRAMEWORK = {
        "DEFAULT_VERSIONING_CLASS": "rest_framework.versioning.URLPathVersioning"
    }
    create_live_worker()
    job, cron = tickers.noop.enqueue(), make_cron()
    routes = [*LIST_ROUTES, "stats", "health", "schema", f"time-tickers/{job.pk}/why"]

    statuses = {route: admin_client.get(f"{prefix}{route}/").status_code for route in routes}
    created = admin_client.post(f"{prefix}time-tickers/", {"function": "noop"}, "application/json")
    paused = admin_client.post(f"{prefix}cron-tickers/{cron.pk}/pause/")

    assert statuses == dict.fromkeys(routes, 200)
    assert (created.status_code, paused.json()["is_enabled"]) == (201, False)


@pytest.mark.urls(__name__)
def test_a_throttle_sees_the_url_parameters(admin_client, monkeypatch):
    class VersionThrottle(BaseThrottle):
        def allow_request(self, request, view):
            return view.kwargs["version"] == "v2"

    monkeypatch.setattr(TickerViewSet, "throttle_classes", [VersionThrottle])

    assert admin_client.get("/api/v1/ticker/gates/").status_code == 429
    assert admin_client.get("/api/v2/ticker/gates/").status_code == 200


@pytest.mark.urls(__name__)
def test_metrics_under_a_url_prefix_with_parameters(client):
    assert client.get("/acme/metrics/", headers=TOKEN).status_code == 200


def test_login_required_middleware(client, settings):
    middleware = "django.contrib.auth.middleware.LoginRequiredMiddleware"
    settings.MIDDLEWARE = [*settings.MIDDLEWARE, middleware]

    assert client.get("/metrics/", headers=TOKEN).status_code == 200
    assert client.get("/metrics/").status_code == 403
    assert client.get("/api/ticker/gates/").status_code == 403


def test_the_site_cache_stores_no_response(admin_client, settings):
    settings.MIDDLEWARE = [
        "django.middleware.cache.UpdateCacheMiddleware",
        *settings.MIDDLEWARE,
        "django.middleware.cache.FetchFromCacheMiddleware",
    ]
    for route in ("/metrics/", "/api/ticker/time-tickers/"):
        before = admin_client.get(route).text
        tickers.noop.enqueue()
        assert admin_client.get(route).text != before


def test_atomic_requests(transactional_db, admin_client, monkeypatch):
    monkeypatch.setitem(connection.settings_dict, "ATOMIC_REQUESTS", True)
    valid, invalid = {"function": "noop"}, {"function": "absent"}

    assert (
        call_api(admin_client, "POST", "time-tickers/batch/", [valid, invalid]).status_code == 400
    )
    assert call_api(admin_client, "POST", "time-tickers/", valid).status_code == 201
    assert Job.objects.count() == 1
    with CaptureQueriesContext(connection) as queries:
        assert admin_client.get("/metrics/").status_code == 200
    assert not [query for query in queries if query["sql"].startswith("BEGIN")]


REQUEST_SCRIPT = """

from django.contrib.auth.models import User
from django.test import Client
client = Client()
client.force_login(User.objects.get())
for route in {routes!r}:
    print(client.get("/api/ticker/" + route).text)
"""


def test_the_projects_defaults_change_no_response(transactional_db, admin_client, tmp_path):
    """In another process, since DRF and django-filter read their defaults at import."""
    for name in ("send", "resend-all"):
        Job.objects.create(function=name, queue_name=name, key=name)
        make_cron(name=name, queue_name=name)
    routes = [
        *(f"time-tickers/?{name}=send" for name in ("function", "queue", "key")),
        *(f"cron-tickers/?{name}=send" for name in ("name", "queue")),
        "cron-tickers/?is_enabled=true&function=noo",
        "time-tickers/?status=ready,scheduled",
    ]
    code = REQUEST_SCRIPT.format(routes=routes)
    defaults = {
        "DEFAULT_VERSIONING_CLASS": "rest_framework.versioning.NamespaceVersioning",
        "DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.DjangoModelPermissions"],
        "DEFAULT_RENDERER_CLASSES": ["rest_framework.renderers.BrowsableAPIRenderer"],
        "DEFAULT_FILTER_BACKENDS": ["rest_framework.filters.SearchFilter"],
        "DEFAULT_PAGINATION_CLASS": "rest_framework.pagination.PageNumberPagination",
        "PAGE_SIZE": 1,
        "DATETIME_FORMAT": "%d.%m.%Y",
        "COERCE_BIGINT_TO_STRING": True,
        "UNAUTHENTICATED_USER": None,
    }

    output = run_command(
        tmp_path,
        *("shell", "-v0", "-c", code),
        ALLOWED_HOSTS=["testserver"],
        REST_FRAMEWORK=defaults,
        FILTERS_DEFAULT_LOOKUP_EXPR="icontains",
        FILTERS_NULL_CHOICE_LABEL="None",
        USE_THOUSAND_SEPARATOR=True,
    ).stdout

    pages = list(map(json.loads, output.splitlines()))
    assert [len(page["results"]) for page in pages] == [1, 1, 1, 1, 1, 0, 2]
    assert pages == [call_api(admin_client, "GET", route).json() for route in routes]


@pytest.mark.urls(__name__)
def test_the_projects_own_schema_under_a_versioned_prefix():
    schema = SchemaGenerator(patterns=urlpatterns[:1]).get_schema(public=True)

    assert "/api/{version}/ticker/time-tickers/{id}/" in schema["paths"]
