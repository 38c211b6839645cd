"""Jobs whose outcomes some databases can't store or commit."""

from django.db import connection

from django_ticker import get_context, ticker_function
from tests.project.app.models import Note
from tests.project.app.tickers import echo
from tests.support import event_log
from tests.support.waiting import wait_until

EMOJI = "\N{PARTY POPPER}"


def produce(what: str):
    match what:
        case "log":
            print(EMOJI)
            return "kept"
        case "error":
            raise ValueError(EMOJI)
        case "progress":
            get_context().progress(1, 2, EMOJI)
        case "result":
            return EMOJI
        case "large result":
            return ["'"] * 200_000
        case "work":
            return echo.step(EMOJI)
        case "large work":
            return echo.step(["'"] * 200_000)
    return None


def produce_atomically(what: str):
    Note.objects.create(text=what)
    return produce(what)


plain = ticker_function("produce")(produce)
atomic = ticker_function("produce-atomically", atomic=True)(produce_atomically)


@ticker_function("commit-after-gate", atomic=True)
def commit_after_gate():
    def commit():
        del connection.commit
        event_log.write_event("commit")
        wait_until(event_log.is_open)
        connection.commit()

    Note.objects.create(text="a")
    connection.commit = commit
