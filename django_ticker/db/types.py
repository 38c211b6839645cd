"""The parameters and results of the dialects' statements. Floats are Unix timestamps."""

from datetime import datetime
from typing import Any, NamedTuple
from uuid import UUID

type Row = dict[str, Any]


def to_row(instance: Any) -> Row:
    values = vars(instance)
    return {field.attname: values[field.attname] for field in instance._meta.concrete_fields}


type PartitionKey = tuple[str, str, str]


class QueuePartition(NamedTuple):
    """The ready jobs of one function, queue and limit key. The other fields describe the first."""

    function: str
    queue_name: str
    limit_key: str
    priority: int
    run_after: float

    @property
    def key(self) -> PartitionKey:
        return self.function, self.queue_name, self.limit_key


class PollResult(NamedTuple):
    """The state from which a worker chooses its next step. `clock` is the database's time."""

    clock: float
    last_due_job_at: float | None
    next_due_job_at: float | None
    last_due_cron_at: float | None
    next_due_cron_at: float | None
    next_lease_end: float | None
    has_unblocked_cron: bool
    has_cancel_requests: bool
    scanned_count: int  # Of partitions, including the paused ones.
    partitions: list[QueuePartition]  # Those that are not paused.


class ClaimRequest(NamedTuple):
    """Up to `limit` jobs from the head of a partition, of priority `min_priority` or higher."""

    function: str
    queue_name: str
    limit_key: str
    min_priority: int
    limit: int


class ClaimScope(NamedTuple):
    """Who claims, and the conditions that apply to every request."""

    worker_id: UUID
    # For `--once`: only the jobs that were due by then, and the jobs that those release.
    cutoff: datetime | None = None
    only_occurrences: bool = False
    # Whether the claimer follows the database's clock, as a worker does, and not a test's.
    follows_database_clock: bool = False


class Claim(NamedTuple):
    """A claimed job: the columns that are needed to dispatch and run it."""

    job_id: str
    number: int
    function: str
    arguments: str | None  # JSON. None if it is too large to prefetch, so the attempt reads it.
    retry_count: int
    retries: int | None
    scheduled_for: str  # UTC, without an offset
    has_parent_or_cron: bool
    has_dependents: bool  # Children or a group wait for it.
    positional_count: int | None
    timeout: float | None
    interruptions: int
    is_exclusive: bool
    starts_children: bool
    queue_name: str
    limit_key: str
    priority: int

    @property
    def key(self) -> tuple[str, int]:
        """The job's id and the claim's number, which together identify one attempt."""
        return self.job_id, self.number
