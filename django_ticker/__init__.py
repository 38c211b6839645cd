"""One-off jobs, crons, retries and chains for Django, kept in your own database."""

import os
import signal
import sys
from importlib import import_module
from typing import TYPE_CHECKING

from django_ticker.choices import Catchup, ClockGap, Overlap, RunCondition, Status
from django_ticker.exceptions import (
    Fail,
    JobInterrupted,
    JobTimeout,
    ResultNotStored,
    Retry,
    Skip,
    Snooze,
    TickerValidationError,
)

__all__ = [
    "Catchup",
    "ClockGap",
    "Cron",
    "Fail",
    "Frequency",
    "JobInterrupted",
    "JobTimeout",
    "Overlap",
    "ResultNotStored",
    "Retry",
    "RunCondition",
    "Skip",
    "Snooze",
    "Status",
    "TickerResult",
    "TickerValidationError",
    "cron_tickers",
    "get_context",
    "group",
    "schedule",
    "sequence",
    "ticker_function",
    "ticker_seeder",
    "time_tickers",
]

# The kernel discards a signal for process 1 that has no handler, and the worker sets its own only
# once the project has loaded. This is the earliest that any of this package's code runs.
if os.getpid() == 1 and "runticker" in sys.argv and not signal.getsignal(signal.SIGTERM):
    signal.signal(signal.SIGTERM, lambda *args: os._exit(0))

# These load on first use, so that settings.py can import the enums before the apps are loaded.
_LAZY_EXPORTS = {
    "context": ["get_context"],
    "cron": ["Cron", "Frequency"],
    "decorators": ["ticker_function", "ticker_seeder"],
    "managers": ["TickerResult", "cron_tickers", "time_tickers"],
    "schedule_builder": ["schedule"],
    "workflows.builder": ["group", "sequence"],
}

if TYPE_CHECKING:
    from django_ticker.context import get_context
    from django_ticker.cron import Cron, Frequency
    from django_ticker.decorators import ticker_function, ticker_seeder
    from django_ticker.managers import TickerResult, cron_tickers, time_tickers
    from django_ticker.schedule_builder import schedule
    from django_ticker.workflows.builder import group, sequence
else:

    def __getattr__(name: str) -> object:
        for module, names in _LAZY_EXPORTS.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"{__name__}.{module}"), name)
                return value
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
