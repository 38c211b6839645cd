"""`--reload`: stops the worker gracefully when the code changes, and starts it again."""

import logging
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import NoReturn

from django.utils import autoreload

from django_ticker.registry import registry
from django_ticker.worker.requests import RemoteSpec
from django_ticker.worker.shutdown import Shutdown

logger = logging.getLogger("django_ticker")

_SNAPSHOT_SECONDS = 30


class Reloader(autoreload.StatReloader):
    """Django's own runs the command in a thread, where signal handlers can't be set."""

    def __init__(self, shutdown: Shutdown) -> None:
        super().__init__()
        self._shutdown = shutdown
        self._changed, self._has_snapshot = threading.Event(), threading.Event()

    def start(self) -> None:
        ticks = self.tick()
        threading.Thread(target=lambda: all(each is None for each in ticks), daemon=True).start()
        self._has_snapshot.wait(_SNAPSHOT_SECONDS)  # An edit before it would go unnoticed.

    def snapshot_files(self) -> Iterator[tuple[Path, float]]:
        yield from super().snapshot_files()
        self._has_snapshot.set()

    def watched_files(self, include_globs: bool = True) -> Iterator[Path]:
        yield from super().watched_files(include_globs)
        for spec in list(registry.functions.values()):
            if isinstance(spec, RemoteSpec) and spec.source_file:
                yield Path(spec.source_file)

    def notify_file_changed(self, path: str | os.PathLike[str]) -> None:
        logger.warning("%s changed. Reloading.", path)
        self._changed.set()
        self._shutdown.request_stop()

    def restart_if_changed(self) -> None:
        if self._changed.is_set() and not self._shutdown.is_signaled:
            self._restart()

    def _restart(self) -> NoReturn:
        """Wait until the code loads, as `runserver` does."""
        command = [*sys.orig_argv[: len(sys.orig_argv) - len(sys.argv) + 1], "check"]
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        while True:
            self._changed.clear()
            if (
                subprocess.call(
                    command, executable=sys.executable, env=environment, stdout=subprocess.DEVNULL
                )
                == 0
            ):
                break
            logger.warning("Waiting for the code to be fixed.")
            self._changed.wait(5)
        sys.stdout.flush()
        os.execv(sys.executable, sys.orig_argv)
