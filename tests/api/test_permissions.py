import re
from uuid import uuid7

import pytest

from django_ticker.api import schema
from tests.project.app import tickers
from tests.project.app.models import Bookmark
from tests.support.api import call_api
from tests.support.workers import run_command

pytestmark = pytest.mark.django_db


def get_required_permissions(method, path):
    route, *rest = path.strip("/").split("/")
    summary_models = ["timeticker", "cronticker", "cronoccurrence", "worker"]
    models = {
        "time-tickers": ["timeticker"],
        "cron-tickers": ["cronticker"],
        "occurrences": ["cronoccurrence"],
        "workers": ["worker"],
        "gates": ["gate"],
        "functions": ["timeticker", "cronticker"],
    }.get(route, summary_models)
    actions = ["change"]
    if method == "GET" or rest == ["preview"]:
        actions = ["view", "change"]
    elif method == "DELETE" or rest == ["batch-delete"]:
        actions = ["delete"]
    elif method == "POST" and rest in ([], ["batch"]):
        actions = ["add"]
    return {f"{action}_{model}" for action in actions for model in models}


def test_each_route_needs_exactly_its_permission(client, log_in):
    routes = [
        (method.upper(), re.sub(r"\{\w+\}", str(uuid7()), path))
        for path, methods in schema.generate_schema("/")["paths"].items()
        for method in methods
    ] + [("GET", "/schema/")]
    codenames = sorted(
        set().union(*(get_required_permissions(*route) for route in routes)) - {"change_worker"}
    )

    def get_allowed_routes():
        return {
            route
            for route in routes
            if call_api(client, route[0], route[1][1:], {}).status_code != 403
        }

    assert len(routes) > 40
    assert get_allowed_routes() == set()
    log_in(*codenames, is_staff=False)
    assert get_allowed_routes() == set()
    for codename in ["nothing", *codenames]:
        log_in(codename)
        assert get_allowed_routes() == {
            route for route in routes if codename in get_required_permissions(*route)
        }, codename


def test_add_and_delete_permissions_do_not_expose_other_rows(log_in):
    job = tickers.echo.using(key="k").enqueue("secret")
    Bookmark.objects.create(job=job)
    client = log_in("add_timeticker", "delete_timeticker")

    assert (
        "secret"
        not in call_api(client, "POST", "time-tickers/", {"function": "echo", "key": "k"}).text
    )
    assert call_api(client, "DELETE", f"time-tickers/{job.pk}/").status_code == 403
    assert Bookmark.objects.exists()


def test_permissions_apply_when_the_project_default_is_allow_any(transactional_db, tmp_path):
    script = """
from django.test import Client
print(*(Client().get(f"/api/ticker/{path}/").status_code for path in ("time-tickers", "health")))
"""
    permissive_settings = {"DEFAULT_PERMISSION_CLASSES": ["rest_framework.permissions.AllowAny"]}

    result = run_command(
        tmp_path,
        "shell",
        "-v0",
        "-c",
        script,
        REST_FRAMEWORK=permissive_settings,
        ALLOWED_HOSTS=["*"],
    )

    assert result.stdout.split() == ["403", "403"]
