"""Real file descriptors for a scheduled command, whose output is copied into the job's log."""

import codecs
import ctypes
import io
import os
import selectors
import sys
import threading
import time
from contextlib import suppress
from typing import TextIO

from django_ticker.db.session import Selector

_PIPE_BYTES = 1024 * 1024
_ENCODING, _ERRORS = "utf-8", "backslashreplace"

# The capture that has redirected descriptors 1 and 2. Log capture passes its writes through it.
active_redirect: OutputCapture | None = None


class OutputCapture:
    """Copies what is written to its pipes into `log`, from `start()` until `stop()`.

    Python's own writes bypass the pipes after draining them, which keeps the lines in order.
    """

    def __init__(self, log: TextIO) -> None:
        self.log = log
        self.is_stopped = False
        # Reentrant, since a command's signal handler may print.
        self.lock = threading.RLock()
        self._pid = os.getpid()
        self._pipes: dict[int | None, _Pipe] = {}  # By the descriptor that each replaces.

    def start(self, *, redirects_process: bool) -> TextIO:
        """Return a stream to the log. With `redirects_process`, also copy descriptors 1 and 2."""
        global active_redirect
        self._pipes[None] = stream_pipe = _Pipe(self, None)
        stream_pipe.start_thread()
        if redirects_process:
            _flush_standard_streams()
            for descriptor in (1, 2):
                self._pipes[descriptor] = pipe = _Pipe(self, descriptor)
                pipe.start_thread()
                os.dup2(pipe.writer.fileno(), descriptor)
            active_redirect = self
        return _CommandStream(self, stream_pipe.writer)

    def stop(self) -> None:
        """Restore the descriptors. It is idempotent, so call it again if it was interrupted."""
        global active_redirect
        if active_redirect is self:
            _flush_standard_streams()
            active_redirect = None
        with self.lock:
            for pipe in self._pipes.values():
                pipe.close_writer()
            self.drain_pipes()
            self.is_stopped = True

    def drain_pipes(self) -> None:
        if os.getpid() == self._pid:
            for pipe in list(self._pipes.values()):
                pipe.copy_available()

    def write_text(self, descriptor: int | None, text: str, *, is_stored: bool = True) -> int:
        """Write `text` to the log, and to what `descriptor` was before it was redirected."""
        pipe, data = self._pipes[descriptor], str.encode(text, _ENCODING, _ERRORS)
        if os.getpid() != self._pid:  # A forked child has only a copy of the log.
            _write_bytes(pipe.writer, data)
            return len(text)
        with self.lock:
            self.drain_pipes()
            pipe.forward_bytes(data)
            if is_stored:
                self.log.write(text)
        return len(text)


class _Pipe:
    """A pipe and the thread that reads it, until its last writer has closed it."""

    def __init__(self, capture: OutputCapture, descriptor: int | None) -> None:
        self._capture, self._descriptor = capture, descriptor
        self._original = io.FileIO(os.dup(descriptor), "w") if descriptor else None
        read_end, write_end = os.pipe()
        self._reader, self.writer = io.FileIO(read_end), io.FileIO(write_end, "w")
        os.set_blocking(read_end, False)
        if sys.platform == "linux":
            import fcntl

            # The thread can't read while C code holds the GIL, so leave that code room to write.
            with suppress(OSError):
                fcntl.fcntl(write_end, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
        self._buffer = bytearray(_PIPE_BYTES)
        self._decoder = codecs.getincrementaldecoder(_ENCODING)(_ERRORS)

    def start_thread(self) -> None:
        threading.Thread(target=self._copy_until_eof, name="ticker-output", daemon=True).start()

    def close_writer(self) -> None:
        if self._descriptor and self._original and not self.writer.closed:
            os.dup2(self._original.fileno(), self._descriptor)
        self.writer.close()

    def copy_available(self) -> bool:
        """Read once, so that a process that never stops writing blocks no caller. False at EOF."""
        with self._capture.lock:
            byte_count = 0 if self._reader.closed else self._reader.readinto(self._buffer)
            if byte_count:
                data = bytes(memoryview(self._buffer)[:byte_count])
                if not self._capture.is_stopped:
                    self._capture.log.write(self._decoder.decode(data))
                self.forward_bytes(data)
            return byte_count != 0

    def forward_bytes(self, data: bytes) -> None:
        if self._original and not self._original.closed:
            with suppress(OSError):  # The worker's output may have been closed.
                _write_bytes(self._original, data)

    def _copy_until_eof(self) -> None:
        with Selector() as selector:
            selector.register(self._reader, selectors.EVENT_READ)
            while self.copy_available():
                if sys.platform == "win32":  # It can't wait on a pipe.
                    time.sleep(0.01)
                else:
                    selector.select()
        with self._capture.lock:
            self._reader.close()
            if self._original:
                self._original.close()


class _CommandStream(io.TextIOWrapper):
    """A command's `stdout` and `stderr`."""

    def __init__(self, capture: OutputCapture, writer: io.FileIO) -> None:
        super().__init__(writer, _ENCODING, _ERRORS)
        self._capture = capture

    def write(self, text: str) -> int:
        return self._capture.write_text(None, text)

    def flush(self) -> None:
        """Do nothing, since nothing is buffered."""

    def close(self) -> None:
        """Do nothing, so that a command cannot close its log."""


def _write_bytes(file: io.FileIO, data: bytes) -> None:
    while data:
        data = data[os.write(file.fileno(), data) :]


def _flush_standard_streams() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # The command may have closed or replaced it.
            stream.flush()  # type: ignore[union-attr]
    with suppress(Exception):  # C's `stdout` is fully buffered unless it is a terminal.
        ctypes.CDLL(None).fflush(None)
