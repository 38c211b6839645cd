"""The chaos run's audit reports each breach of a limit, and excuses only the documented ones."""

from types import SimpleNamespace

import pytest

from django_ticker.models import Job
from tests.chaos.limit_audit import LimitAudit


def count_violations(function, events, interruptions=1):
    jobs = {name: Job(function=function, interruptions=interruptions) for name in "abc"}
    return len(list(LimitAudit(sorted(events, key=lambda e: e.time), jobs).find_violations()))


def build_event(event, time, job=None, **details):
    return SimpleNamespace(event=event, time=time, job=job, pid=job, target=1, **details)


def build_suspension(pid, suspended, resumed):
    suspension = build_event("suspend", suspended, pids=[pid], includes_executors=True)
    return [suspension, build_event("resume", resumed)]


@pytest.mark.parametrize(
    ("events", "interruptions", "expected"),
    [
        ([], 1, 0),
        ([build_event("end", 4, "a")], 1, 0),
        ([build_event("end", 6, "a")], 1, 1),
        ([build_event("heartbeat", 6, "a")], 1, 1),
        ([build_event("end", 6, "a"), *build_suspension("a", 1, 6)], 1, 0),
        ([build_event("end", 6, "a"), *build_suspension("a", 1, 6)], 0, 1),
        ([build_event("end", 6, "a"), *build_suspension("a", 1, 2)], 1, 1),
        ([build_event("end", 6, "a"), *build_suspension("c", 1, 6)], 1, 1),
    ],
)
def test_concurrency_violations(events, interruptions, expected):
    starts = [build_event("start", 0, "a"), build_event("start", 5, "b")]

    assert count_violations("gated-single", starts + events, interruptions) == expected


@pytest.mark.parametrize(
    ("third_start", "events", "expected"),
    [
        (60, [], 0),
        (59, [], 1),
        (59, [build_event("step-forward", 30)], 0),
        (59, [build_event("step-forward", 70)], 1),
        (59, build_suspension("c", 50, 59), 0),
        (59, build_suspension("c", 50, 55), 1),
    ],
)
def test_rate_violations(third_start, events, expected):
    starts = list(map(build_event, ["start"] * 3, [0, 1, third_start], "abc", strict=True))

    assert count_violations("two-per-minute", starts + events) == expected
