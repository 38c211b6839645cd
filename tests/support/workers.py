"""Real `runticker` subprocesses for tests."""

import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
from django.db import connection, transaction

from django_ticker.models import Worker
from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
DJANGO_ADMIN = (sys.executable, "-m", "django")
START_METHOD = ("--start-method", os.environ.get("TEST_START_METHOD", "auto"))


def get_database_settings():
    keys = ("ENGINE", "NAME", "HOST", "PORT", "USER")
    return {key: connection.settings_dict[key] for key in keys}


def build_environment(directory, database=None, **settings):
    """Return the variables that point a subprocess's settings at this test's database."""
    settings = {"DATABASES": {"default": get_database_settings() | (database or {})}} | settings
    return os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.project.settings",
        "TEST_SETTINGS": json.dumps(settings),
        "TEST_DIRECTORY": str(directory),
        "PYTHONPATH": os.pathsep.join([str(ROOT), str(directory)]),
    }


def run_command(directory, *arguments, check=True, **settings):
    """Run a management command in a subprocess."""
    command = [*DJANGO_ADMIN, *arguments]
    result = subprocess.run(
        command, env=build_environment(directory, **settings), capture_output=True, text=True
    )
    assert not (check and result.returncode), result.stderr
    return result


class WorkerProcess:
    def __init__(self, log, arguments, env, launcher):
        self.log = log
        with log.open("w") as output:
            self.process = subprocess.Popen(
                [*launcher, "runticker", *START_METHOD, *map(str, arguments)],
                env=env,
                stdout=output,
                stderr=output,
                process_group=0,
            )
        self.pid = self.process.pid

    @property
    def output(self):
        return self.log.read_text(errors="replace")

    def wait_for_output(self, text):
        wait_until(lambda: text in self.output)

    def wait_until_registered(self):
        wait_until(lambda: Worker.objects.filter(pid=self.pid) or self.process.poll() is not None)
        assert self.process.poll() is None, self.output
        return self

    def get_descendants(self):
        try:
            return psutil.Process(self.pid).children(recursive=True)
        except psutil.NoSuchProcess:
            return []

    def send_signal(self, signal_number, *, include_descendants=False):
        for process in self.get_descendants() if include_descendants else ():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)
        self.process.send_signal(signal_number)

    def suspend(self):
        """Send SIGSTOP while the worker holds no SQLite write lock, which would block others."""
        with transaction.atomic():
            self.send_signal(signal.SIGSTOP, include_descendants=True)

    def resume(self):
        self.send_signal(signal.SIGCONT, include_descendants=True)

    def wait(self, timeout=60):
        return self.process.wait(timeout)

    def stop(self):
        self.send_signal(signal.SIGTERM)
        assert self.wait() == 0, self.output

    def kill(self):
        self.send_signal(signal.SIGKILL, include_descendants=True)
        self.wait()


class Workers:
    def __init__(self, directory):
        self.directory = directory
        self.started = []

    def start(self, *arguments, database=None, env=None, launcher=DJANGO_ADMIN, **settings):
        log = self.directory / f"worker-{len(self.started)}.log"
        env = build_environment(self.directory, database, **settings) | (env or {})
        self.started.append(worker := WorkerProcess(log, arguments, env, launcher))
        return worker

    def run_once(self, *arguments, **settings):
        worker = self.start("--once", *arguments, **settings)
        assert worker.wait(150) == 0, worker.output
        return worker

    def close(self):
        for worker in self.started:
            if worker.process.poll() is None:
                worker.kill()
            print(worker.output[-5000:])


def has_exited(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
