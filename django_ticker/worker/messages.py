"""The messages between a coordinator's threads. A sender never changes what it has sent."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

from django_ticker.context import Progress
from django_ticker.execution.context import ClaimKey
from django_ticker.jobs.events import Event
from django_ticker.jobs.outcomes import Report
from django_ticker.worker.batches import Batch


class Capacity(NamedTuple):
    """The load of the sync slots, or of the async ones."""

    # Prefetched jobs end too soon to count against these.
    free_slots: int
    free_reserved: int
    top_priority: int  # Of the running jobs.
    prefetched_count: int
    backlog_seconds: float  # How long the oldest claimed job has waited for a slot.


class Load(NamedTuple):
    capacities: tuple[Capacity, Capacity]  # By `is_async`.
    idle_isolated_count: int
    free_isolated_async: int
    running_by_queue: Counter[str]
    prefetched: Counter[tuple[str, str]]  # By function and queue.
    slot_limits: Mapping[str, int]  # By function, for those that drain faster on fewer slots.
    job_count: int


class DueMarkers(NamedTuple):
    """What a poll found for the maintenance thread. Each value changes when new work is due."""

    last_due_cron_at: float | None = None
    has_unblocked_cron: bool = False
    has_dead_worker: bool = False
    next_due_cron_at: float | None = None


# To the fetcher.


@dataclass(frozen=True, slots=True)
class StartClaiming:
    cutoff: datetime | None


@dataclass(frozen=True, slots=True)
class Update:
    """What has happened in the executors since the last update."""

    number: int
    reports: Sequence[tuple[str, Sequence[Report]]]  # By function.
    progress: Mapping[str, Progress]
    has_dependents: bool  # Children or a group wait for one of the reported jobs.
    started_parent_ids: Sequence[str]
    long_running_functions: Sequence[str]
    quarantined_functions: Sequence[str]
    load: Load
    # The number of the latest `Claimed` that `load` includes.
    claim_number: int
    is_stopping: bool


@dataclass(frozen=True, slots=True)
class AuditResult:
    """The database gives the worker these claims, but no executor or queue has them."""

    keys: frozenset[ClaimKey]


@dataclass(frozen=True, slots=True)
class RowsChanged:
    pass


@dataclass(frozen=True, slots=True)
class Settled:
    """Whatever these markers show as due is locked, or is for other workers."""

    markers: DueMarkers


# To the fetcher and the maintenance thread.


@dataclass(frozen=True, slots=True)
class LeaseRenewed:
    clock_step: float  # Seconds, or 0 if the database's clock ran steadily.


# To the maintenance thread.


@dataclass(frozen=True, slots=True)
class Seeded:
    pass


# To the heartbeat.


@dataclass(frozen=True, slots=True)
class RenewNow:
    """The clock has stepped, or a connection has failed or recovered."""


@dataclass(frozen=True, slots=True)
class ErrorChanged:
    error: str  # Why executors can't start, or empty.


# To the supervisor.


@dataclass(frozen=True, slots=True)
class CronsReconciled:
    pass


@dataclass(frozen=True, slots=True)
class Claimed:
    number: int
    batches: Sequence[Batch]


@dataclass(frozen=True, slots=True)
class StandbyChanged:
    """Whether `at_most_once` jobs are ready, which are claimed only for an idle executor."""

    is_needed: bool


@dataclass(frozen=True, slots=True)
class AuditRequest:
    held_keys: frozenset[ClaimKey]


@dataclass(frozen=True, slots=True)
class CancelRequested:
    job_ids: frozenset[str]


@dataclass(frozen=True, slots=True)
class EventsCommitted:
    events: Sequence[Event]


@dataclass(frozen=True, slots=True)
class FailuresStored:
    """The events of these jobs have been sent, so no executor need keep their exceptions."""

    job_ids: frozenset[str]


@dataclass(frozen=True, slots=True)
class FunctionNeeded:
    name: str


@dataclass(frozen=True, slots=True)
class Drained:
    """For `--once`: nothing was left to do as of that update."""

    update_number: int


@dataclass(frozen=True, slots=True)
class ThreadEnded:
    name: str
    error: BaseException | None
