"""Runs the management command of a `schedule.command` entry as a terminal would."""

import signal
from collections.abc import Mapping, Sequence
from typing import Any

from django.core import management

from django_ticker.context import get_context
from django_ticker.scheduling.command_output import OutputCapture

_TIMER_NAMES = ("ITIMER_REAL", "ITIMER_VIRTUAL", "ITIMER_PROF")
_TIMERS = [getattr(signal, name) for name in _TIMER_NAMES if hasattr(signal, name)]


def run_scheduled_command(
    command: str | management.BaseCommand, args: Sequence[Any], options: Mapping[str, Any]
) -> None:
    context: Any = get_context()
    is_isolated = context.job_id is not None and context.runner.is_isolated
    signal_state = _SignalState() if is_isolated else None
    capture = OutputCapture(context.output)

    def restore_process() -> None:
        if signal_state:
            signal_state.restore()
        capture.stop()

    try:
        try:
            stream = capture.start(redirects_process=is_isolated)
            management.call_command(
                command, *args, **{"stdout": stream, "stderr": stream, **options}
            )
        except SystemExit as system_exit:
            if system_exit.code:
                raise
        finally:
            restore_process()
    except BaseException:
        restore_process()  # The timeout is raised once, and may have interrupted the first call.
        raise


class _SignalState:
    """The process's signal handlers and idle timers, as they were before the command."""

    def __init__(self) -> None:
        self._handlers = {number: signal.getsignal(number) for number in signal.valid_signals()}
        # A timer that is already running belongs to the executor.
        self._idle_timers = [timer for timer in _TIMERS if not any(signal.getitimer(timer))]

    def restore(self) -> None:
        # Timers go first, since their signals' default action ends the process.
        for timer in self._idle_timers:
            signal.setitimer(timer, 0)
        for number, handler in self._handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)
