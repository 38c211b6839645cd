"""Signals about jobs and crons. All but `ticker_started` are sent after the change commits."""

import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from django.dispatch import Signal

from django_ticker import compat

logger = logging.getLogger("django_ticker")

ticker_started = Signal()  # Arguments: job. Sent in the job's thread.
ticker_finished = Signal()  # Arguments: job, duration_ms. Sent on success only.
ticker_failed = Signal()  # Arguments: job, exception, will_retry.
ticker_skipped = Signal()  # Arguments: job, reason.
ticker_cancelled = Signal()  # Arguments: job.
cron_overdue = Signal()  # Arguments: cron_ticker. No success within `expect_success_within`.
cron_recovered = Signal()  # Arguments: cron_ticker. The cron is no longer overdue.
executor_started = Signal()  # Arguments: worker. Sent in a new executor, before its first job.


class ConditionalReceiver(NamedTuple):
    """A receiver that counts as connected only while `is_active()`, and has no cost otherwise."""

    receiver: Callable[..., object]
    is_active: Callable[[], bool]


conditional_receivers: dict[Signal, ConditionalReceiver] = {}


def has_receivers(signal: Signal) -> bool:
    return compat.is_connected(signal) or (
        signal in conditional_receivers and conditional_receivers[signal].is_active()
    )


def send_signal(signal: Signal, sender: type, **kwargs: Any) -> None:
    """Call the receivers, and log their exceptions so that none affects the job."""
    responses: list[Any]
    try:
        responses = signal.send_robust(sender, **kwargs)
    except SystemExit as error:
        responses = [(signal, error)]
    if (conditional := conditional_receivers.get(signal)) and conditional.is_active():
        try:
            conditional.receiver(**kwargs)
        except Exception as error:
            responses.append((conditional.receiver, error))
    for receiver, response in responses:
        if isinstance(response, BaseException):
            logger.error("Signal receiver %r raised an exception.", receiver, exc_info=response)
