"""Starts an executor's process, by fork or by spawn, and ends it with all that it has started."""

import json
import logging
import os
import pickle
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from enum import StrEnum
from pathlib import Path
from typing import Any, NoReturn

import psutil
from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import connections

from django_ticker import compat
from django_ticker.worker import bootstrap
from django_ticker.worker.executor.main import run_executor
from django_ticker.worker.parent_death_pipe import ParentDeathPipe
from django_ticker.worker.template import Template, close_connections, get_fork_unsafe_reason

logger = logging.getLogger("django_ticker")

# A test runner changes these after the settings have loaded.
_DATABASE_KEYS = ("NAME", "USER", "HOST", "PORT")


class StartMethod(StrEnum):
    AUTO = "auto"
    FORK = "fork"
    SPAWN = "spawn"


class ChildProcess:
    """An executor's process, which leads a process group."""

    def __init__(self, pid: int, poll: Callable[[], int | None], pipe: ParentDeathPipe) -> None:
        self.pid, self._poll, self.pipe = pid, poll, pipe
        self._exit_description: str | None = None
        self._process: psutil.Process | None = None
        with suppress(psutil.Error):
            self._process = psutil.Process(pid)  # Its signals never reach a process that reuses it.
        pipe.arm(pid)

    def poll_exit(self) -> str | None:
        """Return how the process ended, or None while it is running."""
        if self._exit_description is None:
            try:
                if (code := self._poll()) is not None:
                    name = signal.strsignal(-code) if code < 0 else None
                    self._exit_description = (
                        f"signal {-code}, {name}" if code < 0 else f"exit code {code}"
                    )
            except OSError:  # Its parent, the template, is gone.
                self._exit_description = None if self._is_running() else "exit status unknown"
        return self._exit_description

    def get_resident_bytes(self) -> int:
        with suppress(psutil.Error):
            return self._process.memory_info().rss if self._process else 0
        return 0

    def send_signal(self, number: int) -> None:
        if self._process:
            with suppress(psutil.Error):
                self._process.send_signal(number)

    def kill(self, *, only_subprocesses: bool = False) -> None:
        targets = []
        if self._process:
            with suppress(psutil.Error):
                targets = self._process.children(recursive=True)
            if not only_subprocesses:  # First: a job could take its subprocess's end for success.
                targets.insert(0, self._process)
        for target in targets:
            with suppress(psutil.Error):
                target.kill()
        if sys.platform != "win32" and not only_subprocesses:
            with suppress(OSError):
                os.killpg(self.pid, signal.SIGKILL)

    def _is_running(self) -> bool:
        with suppress(psutil.Error):
            process = self._process
            return bool(process and process.is_running() and process.status() != "zombie")
        return False


class Launcher:
    """Create it before the coordinator has a thread or a socket."""

    def __init__(self, method: StartMethod, *, is_from_command_line: bool) -> None:
        self._project = _describe_project(is_from_command_line)
        self._template: Template | None = None
        close_connections()
        if method == StartMethod.FORK and not hasattr(os, "fork"):
            raise ImproperlyConfigured(f"--start-method fork is not available on {sys.platform}.")
        reason = get_fork_unsafe_reason() if method == StartMethod.AUTO else None
        if method == StartMethod.SPAWN or reason:
            self.description = f"spawn ({reason or '--start-method spawn'})"
            self._pickle_settings()  # Raises now if spawning can't work.
        else:
            self.description = "fork"
            self._template = Template(self._run_forked_executor)

    @property
    def template_pid(self) -> int | None:
        return self._template.pid if self._template else None

    def start_process(self) -> tuple[ChildProcess, socket.socket]:
        """Return the process and a socket to it. Raises `OSError`."""
        parent_socket, child_socket = socket.socketpair()
        pipe = ParentDeathPipe()
        with child_socket:
            try:
                process = self._fork(child_socket, pipe) or self._spawn(child_socket, pipe)
            except BaseException:
                for each in (parent_socket, pipe, pipe.child_end):
                    each.close()
                raise
        parent_socket.setblocking(False)
        return process, parent_socket

    def close(self) -> None:
        if self._template:
            self._template.close()

    def _fork(self, child_socket: socket.socket, pipe: ParentDeathPipe) -> ChildProcess | None:
        if template := self._template:
            try:
                pid = template.fork_executor([child_socket.fileno(), pipe.child_end.fileno()])
                return ChildProcess(pid, lambda: template.poll_executor(pid), pipe)
            except OSError:
                if not template.is_closed:
                    raise
            logger.warning("The template process has died. Executors are spawned from now on.")
            self._template = None
        return None

    def _run_forked_executor(self, socket_descriptor: int, pipe_descriptor: int) -> NoReturn:
        os.environ[bootstrap.PROJECT_VARIABLE] = json.dumps(self._project)
        with Path(os.devnull).open() as null:  # As in a spawned one, jobs can't read the terminal.
            os.dup2(null.fileno(), 0)
        run_executor(socket.socket(fileno=socket_descriptor), pipe_descriptor)

    def _spawn(self, child_socket: socket.socket, pipe: ParentDeathPipe) -> ChildProcess:
        try:
            pickled_settings = self._pickle_settings()
        except ImproperlyConfigured as error:
            raise OSError(error) from None
        executable, environment = compat.get_python_without_launcher()
        command = [executable, *compat.get_interpreter_flags(), bootstrap.__file__]
        environment[bootstrap.PROJECT_VARIABLE] = json.dumps(self._project)
        options: dict[str, Any] = {"stdin": subprocess.PIPE, "env": environment}
        if sys.platform == "win32":
            flags = subprocess.CREATE_NEW_PROCESS_GROUP
            child = subprocess.Popen(command, creationflags=flags, **options)
            handles = child_socket.share(child.pid).hex()
        else:
            descriptors = child_socket.fileno(), pipe.child_end.fileno()
            child = subprocess.Popen(command, pass_fds=descriptors, process_group=0, **options)
            handles = " ".join(map(str, descriptors))
        assert child.stdin is not None
        with suppress(BrokenPipeError), child.stdin:
            pickle.dump((sys.path, handles, pickled_settings), child.stdin)
        return ChildProcess(child.pid, child.poll, pipe)

    def _pickle_settings(self) -> bytes | None:
        """Return the values given to `settings.configure()`, if no script will give them again."""
        has_script = self._project["module"] or self._project["script"]
        if has_script or "DJANGO_SETTINGS_MODULE" in os.environ:
            return None
        names = [name for name in dir(settings) if name.isupper() and settings.is_overridden(name)]  # type: ignore[misc]
        try:
            return pickle.dumps({name: getattr(settings, name) for name in names})
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise ImproperlyConfigured(
                f"The settings can't be sent to a spawned executor: {error}. Use a settings "
                "module, or start runticker with execute_from_command_line()."
            ) from error


def _describe_project(is_from_command_line: bool) -> dict[str, Any]:
    """Return what `bootstrap.load_project` needs. Any other script than these could do anything."""
    main = sys.modules["__main__"]
    module = getattr(main.__spec__, "name", None)
    script = getattr(main, "__file__", None)
    argv = sys.argv
    if not is_from_command_line:
        is_manage = script and Path(script).name == "manage.py"
        module, script, argv = None, script if is_manage else None, [sys.argv[0], "runticker"]
    databases = {
        alias: {
            key: os.fspath(value) if isinstance(value := each[key], Path) else value
            for key in _DATABASE_KEYS
        }
        for alias, each in connections.settings.items()
    }
    return {
        "module": module,
        "script": script if script and Path(script).is_file() else None,
        "argv": argv,
        # Not a value that JSON can't hold, which only the project's own code can set again.
        "databases": {
            alias: {key: value for key, value in values.items() if type(value) in (str, int)}
            for alias, values in databases.items()
        },
    }


def resume_spawned_process(handles: str) -> None:
    """Called by `runticker` in a process that `bootstrap` has loaded the project in."""
    for alias, values in json.loads(os.environ[bootstrap.PROJECT_VARIABLE])["databases"].items():
        connections.settings[alias].update(values)
    close_connections()
    if handles and sys.platform == "win32":
        run_executor(socket.fromshare(bytes.fromhex(handles)), None)
    elif handles:
        socket_descriptor, pipe_descriptor = map(int, handles.split())
        run_executor(socket.socket(fileno=socket_descriptor), pipe_descriptor)
