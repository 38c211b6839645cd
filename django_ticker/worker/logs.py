"""Calls log handlers from a thread, because one that sends mail could cost a worker its lease.

Not a `QueueListener`: it takes a fixed list of handlers, and waits forever for one that hangs.
"""

import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from queue import Full, Queue, ShutDown

from django_ticker.text import to_single_line

# Past this backlog, records are dropped. Jobs' failures are stored regardless.
MAX_RECORDS = 100_000
FLUSH_SECONDS = 10
REPEAT_SECONDS = 60
_MAX_LOGGED_ERRORS = 1000

_logged_at: dict[str, float] = {}


def log_repeated_error(message: str, error: BaseException | None = None) -> None:
    """Log an error that recurs on each retry, at most once in `REPEAT_SECONDS`."""
    text = to_single_line(" ".join(f"{message} {error or ''}".split()))
    if text not in _logged_at or time.monotonic() - _logged_at[text] >= REPEAT_SECONDS:
        if len(_logged_at) >= _MAX_LOGGED_ERRORS:
            _logged_at.clear()
        _logged_at[text] = time.monotonic()
        logging.getLogger("django_ticker").error("%s", text, exc_info=error)


@contextmanager
def log_in_background(logger: logging.Logger) -> Iterator[None]:
    records: Queue[logging.LogRecord] = Queue(MAX_RECORDS)

    def queue_record(record: logging.LogRecord) -> bool:
        with suppress(Full):
            records.put_nowait(record)
        return False

    def handle_records() -> None:
        with suppress(ShutDown):
            while True:
                record = records.get()
                with suppress(Exception):
                    logger.callHandlers(record)

    thread = threading.Thread(target=handle_records, name="ticker-logs", daemon=True)
    thread.start()
    logger.addFilter(queue_record)
    try:
        yield
    finally:
        logger.removeFilter(queue_record)
        records.shutdown()
        thread.join(FLUSH_SECONDS)
