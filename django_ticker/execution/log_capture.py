"""Copies a job's log records and printed output into its `JobLog`.

A record is stored as the project's handlers filter and format it, so that redaction applies.
"""

import io
import logging
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from copy import copy
from logging import Handler, Logger, LogRecord
from logging.handlers import (
    MemoryHandler,
    QueueHandler,
    QueueListener,
    RotatingFileHandler,
    TimedRotatingFileHandler,
    WatchedFileHandler,
)
from typing import Any, TextIO

from django_ticker import compat
from django_ticker.context import Context, current_context
from django_ticker.scheduling import command_output
from django_ticker.text import MAX_TEXT_BYTES, to_storable_text

_PLAIN_HANDLER_CLASSES = frozenset(
    {
        logging.StreamHandler,
        logging.FileHandler,
        RotatingFileHandler,
        TimedRotatingFileHandler,
        WatchedFileHandler,
    }
)
_UNKNOWN_LISTENER_MESSAGE = (
    "(A log record was not stored, because the filters behind its QueueHandler are unknown. "
    "Set the handler's listener attribute.)"
)
# Set while handlers run. What they log or print meanwhile is not the job's output.
_dispatch: ContextVar[_Dispatch | None] = ContextVar("django_ticker.dispatch", default=None)

type _FilterResult = tuple[Handler, object]  # A handler, and what its `filter()` returned.


class _Dispatch:
    """The state of one record's pass through the handlers."""

    is_in_handler = False
    filter_results: tuple[_FilterResult, ...] = ()
    # The arguments and the result of the latest call of `Handler.format`.
    formatted: tuple[Handler, LogRecord, str] | None = None


class _DefaultFormatter(logging.Formatter):
    """Formats the date and time once for each second."""

    _cached_time = (0, "")

    def __init__(self) -> None:
        super().__init__("%(asctime)s %(levelname)s %(name)s: %(message)s")

    def format(self, record: LogRecord) -> str:
        if record.exc_info or record.exc_text or record.stack_info:
            return super().format(record)
        second, text = self._cached_time
        if second != int(record.created):
            text = self.formatTime(record, self.default_time_format)
            self._cached_time = int(record.created), text
        prefix = f"{text},{int(record.msecs):03d} {record.levelname} {record.name}"
        return f"{prefix}: {record.getMessage()}"


_DEFAULT_FORMATTER = _DefaultFormatter()


class JobLog(io.TextIOBase):
    """A text stream that keeps the start and the end of its content, in bounded memory."""

    def __init__(self, on_write: Callable[[], None]) -> None:
        self._on_write = on_write
        self._parts: list[str] = []
        self._size = 0

    def write(self, text: str) -> int:
        self._parts.append(text)
        self._size += len(text)
        if self._size > 8 * MAX_TEXT_BYTES:
            content = "".join(parts := self._parts[:])
            self._parts[: len(parts)] = [content[:MAX_TEXT_BYTES], content[-MAX_TEXT_BYTES:]]
            self._size = 2 * MAX_TEXT_BYTES
        self._on_write()
        return len(text)

    def writable(self) -> bool:
        return True

    def close(self) -> None:
        """Do nothing, so that a job cannot close its log."""

    def get_text(self) -> str:
        return to_storable_text("".join(self._parts))


class _LoggingPatch:
    """Captures jobs' log records while it is held. It is reference-counted.

    A handler would miss loggers that don't propagate, and would disable `basicConfig()`.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._reference_count = 0
        self._patched: list[tuple[type, str, object, object]] = []

    def acquire(self) -> None:
        with self._lock:
            self._reference_count += 1
            if self._reference_count == 1:
                self._patch_method(Logger, compat.LOGGER_DISPATCH_METHOD, _wrap_call_handlers)
                self._patch_method(Handler, "handle", _wrap_handle)
                self._patch_method(Handler, "format", _wrap_format)

    __enter__ = acquire

    def __exit__(self, *exc_info: object) -> None:
        with self._lock:
            self._reference_count -= 1
            while self._patched and not self._reference_count:
                owner, name, original, replacement = self._patched.pop()
                if getattr(owner, name) is replacement:  # Keep a patch that a job has applied.
                    setattr(owner, name, original)

    def _patch_method(self, owner: type, name: str, wrap: Callable[[Any], object]) -> None:
        original = getattr(owner, name)
        setattr(owner, name, replacement := wrap(original))
        self._patched.append((owner, name, original, replacement))


logging_patch = _LoggingPatch()


def capture_process_output() -> None:
    """Capture logging, stdout and stderr permanently, in a process that only runs jobs."""
    logging_patch.acquire()
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(line_buffering=True, errors="backslashreplace")
    sys.stdout, sys.stderr = _Tee(sys.stdout), _Tee(sys.stderr)
    # If logging is unconfigured, this adds INFO to jobs' logs and nothing to the terminal.
    if not logging.root.handlers and logging.root.level == logging.WARNING:
        logging.root.setLevel(logging.INFO)


class _Tee:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        if (redirect := command_output.active_redirect) and (
            descriptor := _get_standard_descriptor(self._stream)
        ):
            return redirect.write_text(descriptor, text, is_stored=not _dispatch.get())
        written = self._stream.write(text)
        if type(context := current_context.get()) is not Context and not _dispatch.get():
            context.output.write(text)
        return written

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)


def _get_standard_descriptor(stream: Any) -> int | None:
    """Return 1 or 2 if `stream` writes straight to that descriptor."""
    if type(stream) is not io.TextIOWrapper or stream.closed:
        return None
    with suppress(OSError):
        if (descriptor := stream.fileno()) in (1, 2):
            return descriptor
    return None


def _wrap_call_handlers(call_handlers: Callable[..., None]) -> Callable[..., None]:
    def call_handlers_and_capture(logger: Logger, record: LogRecord) -> None:
        context = current_context.get()
        if type(context) is Context or _dispatch.get():
            return call_handlers(logger, record)
        if redirect := command_output.active_redirect:
            redirect.drain_pipes()  # Earlier output goes first.
        with _dispatch.set(dispatch := _Dispatch()):
            call_handlers(logger, record)
            try:
                if (text := _format_record(logger, record, dispatch)) is not None:
                    context.output.write(text + "\n")
            except Exception:
                pass  # The handlers have reported a malformed record.
        return None

    return call_handlers_and_capture


def _wrap_handle(handle: Callable[..., Any]) -> Callable[..., Any]:
    """Record each handler's filter result, so that a stateful filter runs only once."""

    def handle_and_record_result(handler: Handler, record: LogRecord) -> Any:
        # Through a `_Tee` it bypasses a command's pipe, which would store the record again.
        if command_output.active_redirect and _get_standard_descriptor(vars(handler).get("stream")):
            vars(handler)["stream"] = _Tee(vars(handler)["stream"])
        if (dispatch := _dispatch.get()) is None:
            with _dispatch.set(_Dispatch()):  # A buffer is being flushed, for example.
                return handle(handler, record)
        if dispatch.is_in_handler:
            return handle(handler, record)
        dispatch.is_in_handler = True
        try:
            result = handle(handler, record)
        finally:
            dispatch.is_in_handler = False
        dispatch.filter_results += ((handler, result),)
        return result

    return handle_and_record_result


def _wrap_format(format_record: Callable[..., str]) -> Callable[..., str]:
    def format_and_record_text(handler: Handler, record: LogRecord) -> str:
        text = format_record(handler, record)
        if dispatch := _dispatch.get():
            dispatch.formatted = handler, record, text
        return text

    return format_and_record_text


def _format_record(logger: Logger, record: LogRecord, dispatch: _Dispatch) -> str | None:
    """Return the text of the first handler that accepted `record`, or None to store nothing."""
    if not (results := dispatch.filter_results):
        return _DEFAULT_FORMATTER.format(record) if _is_unconfigured(logger) else None
    # A subclass may redact the text afterwards, and a second handler's filter the record.
    if dispatch.formatted and len(results) == 1:
        handler, formatted_record, text = dispatch.formatted
        is_plain = type(handler) in _PLAIN_HANDLER_CLASSES and "format" not in vars(handler)
        if is_plain and handler.formatter and results[0] == (handler, formatted_record):
            return text
    unformatted = None
    for handler, accepted, is_rewritten in _iter_outputs(results, record, False):
        if isinstance(handler, QueueHandler):
            return _UNKNOWN_LISTENER_MESSAGE
        if _has_own_format(handler):
            return handler.format(accepted)
        if is_rewritten:
            return _DEFAULT_FORMATTER.format(accepted)
        # A handler that cannot have redacted anything, such as `mail_admins`, is the last choice.
        unformatted = accepted
    return _DEFAULT_FORMATTER.format(unformatted) if unformatted else None


def _iter_outputs(
    filter_results: Iterable[_FilterResult], record: LogRecord, is_rewritten: bool
) -> Iterator[tuple[Handler, LogRecord, bool]]:
    """Yield each final handler that accepts `record`, its version, and whether that differs."""
    for handler, result in filter_results:
        if not result or isinstance(handler, logging.NullHandler):
            continue
        accepted = result if isinstance(result, LogRecord) else record
        is_changed = is_rewritten or accepted is not record
        if isinstance(handler, QueueHandler) and (listener := _find_listener(handler)):
            accepted = handler.prepare(accepted)
            is_changed = is_changed or _has_own_format(handler)
            targets = list(listener.handlers)
            if listener.respect_handler_level:
                targets = [target for target in targets if accepted.levelno >= target.level]
        elif isinstance(handler, MemoryHandler) and handler.target:
            accepted, targets = copy(accepted), [handler.target]
        else:
            yield handler, accepted, is_changed
            continue
        # These handlers get the record later, perhaps after the job has ended.
        results = [(target, target.filter(accepted)) for target in targets]
        yield from _iter_outputs(results, accepted, is_changed)


def _has_own_format(handler: Handler) -> bool:
    return handler.formatter is not None or type(handler).format is not Handler.format


def _find_listener(handler: QueueHandler) -> QueueListener | None:
    """Only `dictConfig()` sets `handler.listener`, so otherwise search the running threads."""
    if handler.listener:
        return handler.listener
    for thread in threading.enumerate():
        owner = getattr(compat.get_thread_target(thread), "__self__", None)
        if isinstance(owner, QueueListener) and owner.queue is handler.queue:
            return owner
    return None


def _is_unconfigured(logger: Logger) -> bool:
    """Return whether records propagate to the root logger and reach only `NullHandler`s."""
    while True:
        for handler in logger.handlers:
            if not isinstance(handler, logging.NullHandler):
                return False
        if logger.parent is None or not logger.propagate:
            return logger is logging.root
        logger = logger.parent
