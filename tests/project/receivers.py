"""Writes each signal to the event log, in the workers that load this module."""

from functools import partial

from django_ticker import signals
from tests.support import event_log


def record_signal(name, job=None, cron_ticker=None, **details):
    detail = details.get("reason")
    if "duration_ms" in details:
        detail = type(details["duration_ms"]).__name__
    if "exception" in details:
        detail = f"{type(details['exception']).__name__} {details['will_retry']}"
    text = str(details.get("exception"))
    event_log.write_event("signal", label=name, status=job and job.status, detail=detail, text=text)


for name in ("started", "finished", "failed", "skipped", "cancelled"):
    getattr(signals, f"ticker_{name}").connect(partial(record_signal, name), weak=False)
for name in ("overdue", "recovered"):
    getattr(signals, f"cron_{name}").connect(partial(record_signal, name), weak=False)
