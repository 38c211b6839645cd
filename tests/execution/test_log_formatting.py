"""Log capture formats a record no more often than it must, and stores the same text."""

import logging
from io import StringIO

import pytest

from django_ticker import ticker_function
from django_ticker.testing import run_due

pytestmark = pytest.mark.django_db

logger = logging.getLogger("formatting")


def get_stored_log(function):
    job = ticker_function("logging-job")(function).enqueue()
    run_due()
    return job.attempt_logs.get().log


class CountingFormatter(logging.Formatter):
    call_count = 0

    def format(self, record):
        self.call_count += 1
        return super().format(record)


class RedactingHandler(logging.StreamHandler):
    def format(self, record):
        return super().format(record).replace("hunter2", "[redacted]")


@pytest.mark.parametrize(
    ("handler_class", "expected", "call_count"),
    [(logging.StreamHandler, "hunter2\n", 1), (RedactingHandler, "[redacted]\n", 2)],
)
def test_only_a_plain_handlers_text_is_reused(monkeypatch, handler_class, expected, call_count):
    handler = handler_class(StringIO())
    handler.setFormatter(formatter := CountingFormatter())
    monkeypatch.setattr(logger, "handlers", [handler])
    monkeypatch.setattr(logger, "propagate", False)

    assert get_stored_log(lambda: logger.warning("hunter2")) == expected
    assert formatter.call_count == call_count
    assert logging.Handler.format.__module__ == "logging"


def test_the_default_format_matches_the_standard_formatter(monkeypatch, advance_clock):
    records = []
    monkeypatch.setattr(logging.root, "handlers", [])
    monkeypatch.setattr(logger, "filters", [lambda record: not records.append(record)])

    def log_records():
        for seconds in (0.007, 0.5, 1):
            advance_clock(seconds=seconds)
            logger.warning("After %s s", seconds)
        logger.warning("Failed", exc_info=ValueError("Invalid."))

    log = get_stored_log(log_records)

    formatter = logging.Formatter("%(asctime)s %(levelname)s %(name)s: %(message)s")
    assert log == "".join(f"{formatter.format(record)}\n" for record in records)
