"""Groups claimed jobs into batches. One slot runs the jobs of a batch, one after another."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from enum import Flag, auto
from itertools import batched
from operator import attrgetter

from django_ticker.db.types import Claim
from django_ticker.registry import FunctionSpec

# The jobs of a batch agree on these, so its first claim stands for all.
_get_batch_key = attrgetter(
    *("function", "queue_name", "priority"),
    *("timeout", "interruptions", "is_exclusive", "starts_children"),
)

type Permit = tuple[str, str]  # A function that has `concurrency`, and a limit key.


class ExecutorKind(Flag):
    """Jobs share a process only with those that may be killed for the same reasons."""

    SHARED = 0
    # Killed if the lease can't be renewed: its jobs have an overlap policy or `concurrency`.
    LEASE_BOUND = auto()
    # Killed if its event loop is blocked past the timeout of one of its jobs.
    LOOP_TIMEOUT = auto()
    # Runs one job at a time.
    ISOLATED = auto()


@dataclass(frozen=True, slots=True, eq=False)
class Batch:
    claims: tuple[Claim, ...]
    spec: FunctionSpec
    executor_kind: ExecutorKind
    # Its function was measured as short-running, so it does not count as occupying a slot.
    is_prefetched: bool
    is_reserved: bool
    permits: frozenset[Permit]
    # On the monotonic clock. After `start_by`, the lease or a rate forbids starting a job.
    claimed_at: float
    start_by: float

    @property
    def priority(self) -> int:
        return self.claims[0].priority

    @property
    def queue_name(self) -> str:
        return self.claims[0].queue_name

    @property
    def timeout(self) -> float | None:
        return self.spec.get_timeout(self.claims[0].timeout)

    @property
    def is_lease_bound(self) -> bool:
        return bool(self.permits or self.claims[0].is_exclusive)


def requires_isolation(spec: FunctionSpec) -> bool:
    """Return whether every job of the function runs alone in a process."""
    return spec.isolated or spec.at_most_once or bool(spec.timeout and not spec.is_async)


def choose_executor_kind(claim: Claim, spec: FunctionSpec) -> ExecutorKind:
    if requires_isolation(spec) or claim.interruptions or (claim.timeout and not spec.is_async):
        return ExecutorKind.ISOLATED
    kind = ExecutorKind.LOOP_TIMEOUT if claim.timeout or spec.timeout else ExecutorKind.SHARED
    return kind | ExecutorKind.LEASE_BOUND if claim.is_exclusive or spec.concurrency else kind


def group_claims(claims: Iterable[Claim]) -> Iterable[list[Claim]]:
    """Return the groups within which claims may share a batch."""
    groups = defaultdict(list)
    for claim in claims:
        groups[_get_batch_key(claim)].append(claim)
    return groups.values()


def split_claims(claims: list[Claim], spec: FunctionSpec, size: int) -> Iterator[tuple[Claim, ...]]:
    if spec.limit_by:  # A batch holds a permit of each of its keys, so it should have few.
        claims = sorted(claims, key=attrgetter("limit_key"))
    # Children that run `IN_PROGRESS` are released when their parent's batch starts.
    return batched(claims, 1 if claims[0].starts_children else size, strict=False)


def get_permits(claims: Iterable[Claim], spec: FunctionSpec) -> frozenset[Permit]:
    if not spec.concurrency:
        return frozenset()
    return frozenset([(spec.name, claim.limit_key if spec.limit_by else "") for claim in claims])
