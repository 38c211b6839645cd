"""A single-threaded copy of the loaded project, from which executors are forked.

The coordinator itself can't fork once it has threads: a lock that one holds would stay locked.
"""

import gc
import os
import socket
import struct
import sys
import threading
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NoReturn

import psutil
from django.core.cache import caches
from django.db import connections

from django_ticker import compat
from django_ticker.worker.bootstrap import ignore_stop_signals

_INTEGER = struct.Struct("q")
# A request is `_FORK`, or the id of the process to poll. A negative reply to `_FORK` is an errno.
_FORK, _STILL_RUNNING = 0, 1000
_REPLY_SECONDS = 10


def close_connections() -> None:
    for connection in connections.all(initialized_only=True):
        connection.close()
        if connection.settings_dict["OPTIONS"].get("pool"):
            connection.close_pool()  # type: ignore[attr-defined]
    caches.close_all()


def get_fork_unsafe_reason() -> str | None:
    """Return why a fork of this process would not work like the process itself, if so."""
    if sys.platform != "linux":
        return "fork is safe only on Linux"
    process = psutil.Process()
    if (extra_count := process.num_threads() - 1) > 0:
        current = threading.current_thread()
        names = [thread.name for thread in threading.enumerate() if thread is not current]
        return f"a thread is running: {names[0] if names else f'{extra_count} native'}"
    for each in process.net_connections("all"):
        # A standard stream may be a socket, and processes can share one to the local syslog.
        if each.fd > 2 and (each.family, each.type) != (socket.AF_UNIX, socket.SOCK_DGRAM):
            return f"a socket is open: {each.raddr or each.laddr or f'descriptor {each.fd}'}"
    return None


class Template:
    """The coordinator's side. After any `OSError` but that of a failed fork, it is closed."""

    def __init__(self, run_executor: Callable[[int, int], NoReturn]) -> None:
        self._socket, child_socket = socket.socketpair()
        sys.stdout.flush()
        sys.stderr.flush()
        gc.freeze()  # Otherwise each child's collector would copy every page.
        self.pid = os.fork()
        if not self.pid:
            try:
                self._socket.close()
                _serve_requests(child_socket, run_executor)
            except BaseException:
                traceback.print_exc()
            os._exit(1)
        child_socket.close()
        self._socket.settimeout(_REPLY_SECONDS)
        self.is_closed = False

    def fork_executor(self, descriptors: Sequence[int]) -> int:
        if (pid := self._send_request(_FORK, descriptors)) < 0:
            raise OSError(-pid, os.strerror(-pid))
        return pid

    def poll_executor(self, pid: int) -> int | None:
        """Like `Popen.poll()`. Until this returns a code, no other process can get that id."""
        code = self._send_request(pid)
        return None if code == _STILL_RUNNING else code

    def close(self) -> None:
        if not self.is_closed:
            self.is_closed = True
            self._socket.close()
            with suppress(psutil.Error):
                (process := psutil.Process(self.pid)).kill()
                process.wait(_REPLY_SECONDS)

    def _send_request(self, request: int, descriptors: Sequence[int] = ()) -> int:
        try:
            socket.send_fds(self._socket, [_INTEGER.pack(request)], descriptors)
            if not (reply := self._socket.recv(_INTEGER.size)):
                raise ConnectionError("The template process has exited.")
        except OSError:
            self.close()
            raise
        return int(_INTEGER.unpack(reply)[0])


def _serve_requests(channel: socket.socket, run_executor: Callable[[int, int], NoReturn]) -> None:
    ignore_stop_signals()
    compat.skip_finalizers_at_exit()  # The coordinator owns the project's temporary files.
    while True:
        try:
            data, descriptors, _, _ = socket.recv_fds(channel, _INTEGER.size, 2)
        except ConnectionError:
            return
        if not data:
            return
        if (request := _INTEGER.unpack(data)[0]) != _FORK:
            pid, status = os.waitpid(request, os.WNOHANG)
            reply = os.waitstatus_to_exitcode(status) if pid else _STILL_RUNNING
        elif (reply := _fork_process_group()) == 0:
            channel.close()
            if numpy_random := sys.modules.get("numpy.random"):
                numpy_random.seed()  # Unlike `random`, it would repeat one sequence in each child.
            run_executor(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        with suppress(ConnectionError):
            channel.sendall(_INTEGER.pack(reply))


def _fork_process_group() -> int:
    try:
        pid = os.fork()
    except OSError as error:
        return -(error.errno or 1)
    with suppress(OSError):
        os.setpgid(pid, pid)  # In both processes, since either may need the group first.
    return pid
