"""If `manage.py` works, jobs run. If they can't, the worker says so."""

import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from django_ticker import Status
from django_ticker.models import Job, Worker
from django_ticker.monitoring.diagnostics import explain_ticker
from django_ticker.monitoring.health import check_health
from tests.project import worker_jobs
from tests.project.app import tickers
from tests.support import event_log
from tests.support.jobs import create_live_worker, make_cron, reload_instance
from tests.support.probes import get_probe_arguments, get_probe_status
from tests.support.servers import get_free_port
from tests.support.waiting import wait_for_status, wait_until
from tests.support.workers import DJANGO_ADMIN

FROM_COMMAND_LINE = "management.execute_from_command_line()"
FROM_CODE = "django.setup(); management.call_command(*sys.argv[1:])"
PID_NAMESPACE = ("unshare", "--pid", "--fork", "--mount-proc", "--kill-child")

with_each_method = pytest.mark.parametrize("method", ["fork", "spawn"])


def write_script(directory, setup, call=FROM_COMMAND_LINE, name="manage.py"):
    """Return the command that runs a script, which does `setup` before it loads Django."""
    (script := directory / name).write_text(
        f"import os, sys\n{setup}\nimport django\nfrom django.core import management\n"
        f"if __name__ == '__main__':\n    {call}\n"
    )
    return sys.executable, script


def write_module(directory, code):
    """Return the settings that load a module with `code`."""
    (directory / "startup.py").write_text(f"import os, time\n{code}\n")
    return {"MODULES": ["startup", "tests.project.worker_jobs"], "LEASE": 5}


@pytest.fixture
def pid_namespace():
    if not shutil.which("unshare") or subprocess.call([*PID_NAMESPACE, "true"]):
        pytest.skip("This user can't create a PID namespace.")
    return (*PID_NAMESPACE, *DJANGO_ADMIN)


@with_each_method
@pytest.mark.parametrize("call", [FROM_COMMAND_LINE, FROM_CODE], ids=["command line", "code"])
def test_executors_have_what_manage_py_set_up(workers, tmp_path, method, call):
    setup = (
        "import tests.project.settings as settings\n"
        "sys.modules['aliased_settings'] = settings\n"
        "os.environ['DJANGO_SETTINGS_MODULE'] = 'aliased_settings'\n"
        "settings.DATABASES['default']['CALLBACK'] = lambda: None"
    )
    jobs = [tickers.inject_fault.enqueue("pool"), tickers.echo.using(timeout=60).enqueue([1, 4, 9])]

    worker = workers.run_once(
        "--start-method", method, launcher=write_script(tmp_path, setup, call)
    )

    assert [reload_instance(job).return_value for job in jobs] == [[1, 4, 9]] * 2
    assert f"start method: {method}" in worker.output


@with_each_method
def test_another_script_is_not_run_again_for_configured_settings(workers, tmp_path, method):
    setup = (
        "import tests.project.settings as module; from django.conf import settings\n"
        "from tests.support import event_log; event_log.write_event('script')\n"
        "del os.environ['DJANGO_SETTINGS_MODULE']\n"
        "settings.configure(**{k: v for k, v in vars(module).items() if k.isupper()})"
    )
    job = tickers.async_mark.enqueue()

    launcher = write_script(tmp_path, setup, FROM_CODE, "serve.py")
    workers.run_once("--start-method", method, launcher=launcher)

    assert reload_instance(job).status == Status.SUCCEEDED
    assert len(event_log.read_events("script")) == 1


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("from django.db import connection; connection.ensure_connection()", "fork"),
        (
            "import threading\n"
            "threading.Thread(target=time.sleep, args=[600], name='relay', daemon=True).start()",
            "spawn (a thread is running: relay)",
        ),
        ("import socket; kept = socket.create_server(('127.0.0.1', 0))", "spawn (a socket is open"),
    ],
    ids=["database", "thread", "socket"],
)
def test_the_start_method_depends_on_what_start_up_leaves(workers, tmp_path, code, expected):
    job = tickers.async_mark.enqueue()

    worker = workers.run_once("--start-method", "auto", TICKER=write_module(tmp_path, code))

    assert f"start method: {expected}" in worker.output
    assert reload_instance(job).status == Status.SUCCEEDED


def test_a_forked_executor_loads_nothing_and_removes_no_shared_file(workers, tmp_path):
    code = (
        "import tempfile; from tests.support import event_log\n"
        "directory = tempfile.TemporaryDirectory()\n"
        "event_log.write_event('loaded', label=directory.name)"
    )
    workers.start("--start-method", "fork", TICKER=write_module(tmp_path, code))
    job = worker_jobs.timed.enqueue("sleep")
    executor = psutil.Process(wait_until(lambda: event_log.read_events("start"))[0].pid)

    wait_for_status(job, Status.FAILED)
    executor.wait(30)

    (directory,) = event_log.get_labels("loaded")
    assert (tmp_path / directory).is_dir()


def test_a_forked_executor_exports_its_spans_at_exit(workers, tmp_path):
    code = (
        "from opentelemetry import trace\n"
        "from opentelemetry.sdk.trace import TracerProvider, export\n"
        "trace.set_tracer_provider(provider := TracerProvider())\n"
        "provider.add_span_processor(export.BatchSpanProcessor(export.ConsoleSpanExporter()))"
    )
    middleware = {"MIDDLEWARE": ["django_ticker.contrib.opentelemetry.OpenTelemetryMiddleware"]}
    job = tickers.noop.using(timeout=60).enqueue()

    worker = workers.run_once(
        "--start-method", "fork", TICKER=write_module(tmp_path, code) | middleware
    )

    assert worker.output.count(str(job.pk)) == 1


def test_jobs_go_on_after_the_template_process_dies(workers):
    worker = workers.start("--start-method", "fork")
    running = tickers.gated.enqueue()
    wait_until(lambda: event_log.read_events("start"))

    (template,) = psutil.Process(worker.pid).children()
    template.kill()

    crashing = wait_for_status(
        tickers.inject_fault.using(timeout=60).enqueue("os._exit"), Status.FAILED
    )
    event_log.open_gate()
    assert wait_for_status(running, Status.SUCCEEDED).claims == 1
    assert "exit code 3" in crashing.reason
    worker.stop()
    assert "Executors are spawned from now on" in worker.output


@pytest.mark.parametrize(
    ("failure", "message"),
    [
        ("os._exit(7)", "died while it was starting (exit code 7)"),
        ("time.sleep(600)", "not start within"),
    ],
    ids=["exit", "hang"],
)
def test_an_executor_that_cannot_start_is_reported(workers, tmp_path, failure, message):
    code = (
        "from django_ticker import signals; from tests.support import event_log\n"
        f"def fail(**details): event_log.is_open() or {failure}\n"
        "signals.executor_started.connect(fail)"
    )
    settings, job = write_module(tmp_path, code), tickers.noop.enqueue()
    worker = workers.start(*get_probe_arguments(port := get_free_port()), TICKER=settings)
    once = workers.start("--once", TICKER=settings)

    assert (once.wait(), message in once.output.splitlines()[-1]) == (1, True)
    wait_until(lambda: Worker.objects.get().error)
    assert message in worker.output
    assert (get_probe_status(port, "/live"), get_probe_status(port, "/ready")) == (503, 503)
    health = check_health()
    assert (health.ok, message in health.problems[0].message) == (False, True)
    assert message in str(explain_ticker(reload_instance(job)))
    assert job.claims == 0

    event_log.open_gate()
    wait_for_status(job, Status.SUCCEEDED, timeout=60)
    wait_until(lambda: check_health().ok and get_probe_status(port, "/ready") == 200)


def test_at_most_once_jobs_are_not_claimed_until_an_executor_is_idle(workers, tmp_path):
    code = (
        "from django_ticker import signals; from tests.support import event_log\n"
        "def hang(**details): event_log.is_open('hang') and time.sleep(600)\n"
        "signals.executor_started.connect(hang)"
    )
    worker = workers.start(TICKER=write_module(tmp_path, code) | {"LEASE": 30})
    wait_until(lambda: len(event_log.read_events("executor")) == 2)
    event_log.open_gate("hang")

    tickers.gated_once.enqueue_many([{}] * 8)
    wait_until(lambda: event_log.read_events("start"))
    wait_for_status(tickers.noop.enqueue(), Status.SUCCEEDED)
    worker.kill()

    assert Job.objects.filter(function="gated-once", claims__gt=0).count() == 1


def test_a_task_module_that_raises_is_imported_and_logged_by_an_executor(workers, tmp_path):
    (tmp_path / "broken_tasks.py").write_text(
        "from tests.support import event_log\nevent_log.write_event('import')\n1 / 0\n"
    )
    Job.objects.filter(pk=tickers.noop.enqueue().pk).update_unchecked(function="broken_tasks.send")

    worker = workers.run_once()

    assert "Task broken_tasks.send can't be imported." in worker.output
    assert "ZeroDivisionError" in worker.output
    assert worker.pid != event_log.read_events("import")[0].pid
    assert "has this function" in Job.objects.get().reason


def test_a_task_module_that_imports_slowly_runs_with_its_receivers(workers, tmp_path):
    (tmp_path / "slow_tasks.py").write_text(
        "import time; from django.tasks import task; import tests.project.receivers\n"
        "time.sleep(3)\n@task(timeout=1)\ndef send(n=0): return 'sent'\n"
    )
    Job.objects.filter(pk=tickers.noop.enqueue().pk).update_unchecked(function="slow_tasks.send")

    worker = workers.run_once()

    assert Job.objects.get().return_value == "sent"
    assert "finished" in event_log.get_labels("signal")
    assert "Replacing" not in worker.output


def test_as_process_one_the_worker_reaps_orphans(workers, pid_namespace):
    worker = workers.start(
        launcher=pid_namespace, TICKER={"MODULES": ["tests.project.worker_jobs"]}
    )

    for job in worker_jobs.leave_orphan.enqueue_many([{}] * 5):
        wait_for_status(job, Status.SUCCEEDED)

    def get_process_names():
        process_ids = {each.pid for each in worker.get_descendants()}
        return {
            each.info["name"] for each in psutil.process_iter(["name"]) if each.pid in process_ids
        }

    wait_until(lambda: get_process_names().isdisjoint(["sh", "true"]))


def test_as_process_one_the_worker_exits_at_sigterm_during_start_up(
    workers, tmp_path, pid_namespace
):
    code = "from tests.support import event_log; event_log.write_event('loading'); time.sleep(600)"
    worker = workers.start(launcher=pid_namespace, TICKER=write_module(tmp_path, code))
    wait_until(lambda: event_log.read_events("loading"))

    worker.get_descendants()[0].send_signal(signal.SIGTERM)

    assert worker.wait(20) == 0


@pytest.mark.skipif(not socket.has_dualstack_ipv6(), reason="This host has no IPv6.")
@pytest.mark.parametrize(("host", "addresses"), [("", ["127.0.0.1", "[::1]"]), ("::1", ["[::1]"])])
def test_probes_listen_on_ipv6(workers, host, addresses):
    workers.start("--health-port", port := get_free_port(), "--health-host", host)

    for address in addresses:
        wait_until(lambda address=address: get_probe_status(port, "/ready", address) == 200)


def test_health_reports_mixed_versions(db):
    create_live_worker(version="0.1.0")
    assert not check_health().problems

    create_live_worker(version="0.2.0")

    (problem,) = check_health().problems
    assert (problem.is_notice, "0.1.0, 0.2.0" in problem.message) == (True, True)


def test_an_error_in_a_thread_ends_the_worker(workers, tmp_path):
    code = "from django_ticker.worker import fetcher; fetcher.poll_jobs = lambda *a, **k: 1 / 0"

    worker = workers.start(TICKER=write_module(tmp_path, code))

    assert worker.wait() == 1
    assert "The fetcher thread has failed: ZeroDivisionError" in worker.output


def test_an_error_in_the_maintenance_thread_loses_no_outcome(workers, tmp_path):
    code = "from django_ticker.worker import maintenance; maintenance.plan_crons = lambda *a: 1 / 0"
    worker = workers.start(TICKER=write_module(tmp_path, code))
    job = tickers.gated.enqueue()
    wait_until(lambda: event_log.read_events("start"))

    make_cron("* * * * * *")

    assert worker.wait() == 1
    assert (reload_instance(job).status, job.interruptions) == (Status.READY, 0)
