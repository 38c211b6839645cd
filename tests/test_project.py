"""The example project, and the app when installed in a user's project."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.workers import ROOT, build_environment, run_command

pytestmark = pytest.mark.only_on("sqlite")


def run_python(*arguments, env=None, cwd=ROOT):
    default_env = os.environ.copy()
    default_env.pop("DJANGO_SETTINGS_MODULE", None)
    process = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=env or default_env,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout + process.stderr


def test_the_examples_own_tests_pass(monkeypatch, tmp_path):
    monkeypatch.setenv("SHOP_DATABASE", str(tmp_path / "shop.sqlite3"))

    assert "Ran 5 tests" in run_python("manage.py", "test", "example_project")


def test_the_demo_shows_jobs_running(monkeypatch, tmp_path):
    monkeypatch.setenv("SHOP_DATABASE", str(tmp_path / "shop.sqlite3"))
    monkeypatch.delenv("DJANGO_SETTINGS_MODULE")
    pending_functions = {"send-reminder", "sync-catalog", "notify-warehouse", "report-import"}
    command = [sys.executable, "manage.py", "demo", "--port", "0"]

    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as demo:
        assert demo.stdout.readline().startswith("Admin: http://127.0.0.1:")
        for line in demo.stdout:
            if "succeeded" in line:
                pending_functions.discard(line.split()[1])
            if not pending_functions:
                break
        demo.terminate()
        demo.communicate()

    assert (pending_functions, demo.returncode) == (set(), 0)


@pytest.mark.parametrize("field", ["AutoField", "BigAutoField"])
def test_no_migration_is_missing(transactional_db, tmp_path, field):
    run_command(
        tmp_path,
        "makemigrations",
        "--check",
        "django_ticker",
        DEFAULT_AUTO_FIELD=f"django.db.models.{field}",
    )


def test_startup_runs_no_query_and_imports_no_slow_module(db, tmp_path):
    code = (
        "import django, django_ticker, json, sys; django_ticker.Catchup.ONCE; django.setup();"
        "from django.db import connection; assert connection.connection is None;"
        "print(json.dumps(list(sys.modules)))"
    )

    loaded = json.loads(run_python("-c", code, env=build_environment(tmp_path)))

    assert not {"pydantic", "cron_descriptor", "rest_framework", "psutil", "croniter"} & set(loaded)


def test_it_needs_no_other_app(transactional_db, tmp_path):
    process = run_command(
        tmp_path,
        "runticker",
        "--once",
        INSTALLED_APPS=["django_ticker"],
        ROOT_URLCONF=None,
        MIDDLEWARE=[],
    )

    assert "django-ticker worker" in process.stdout


def test_a_top_level_tickers_module_is_found_and_seeded_by_migrate(empty_database, tmp_path):
    code = "from django_ticker import schedule\nschedule.add('top-level', print).repeat('@daily')\n"
    (tmp_path / "tickers.py").write_text(code)
    empty_database.migrate()
    (tmp_path / "tickers.py").unlink()

    assert (
        "top-level"
        in run_command(tmp_path, "ticker", "list", database=empty_database.settings).stdout
    )


@pytest.mark.parametrize("flags", [[], ["--skip-checks"]])
def test_no_worker_starts_with_an_invalid_declaration(workers, tmp_path, flags):
    code = (
        "from django_ticker import schedule\nschedule.add('misconfigured', print).repeat('* * *')\n"
    )
    (tmp_path / "tickers.py").write_text(code)

    worker = workers.start(*flags)

    assert (worker.wait(), "misconfigured" in worker.output) == (1, True)
