"""Collects what has happened in the executors, for the supervisor's next message to the fetcher."""

from collections.abc import Collection, Sequence

from django_ticker.context import Progress
from django_ticker.db.types import Claim
from django_ticker.jobs.outcomes import Report, build_unstarted_outcome
from django_ticker.worker.messages import Load, Update


class UpdateBuilder:
    def __init__(self) -> None:
        self.update_number = 0
        self._reset()

    def _reset(self) -> None:
        self.reports: list[tuple[str, Sequence[Report]]] = []
        self.progress: dict[str, Progress] = {}
        self.started_parent_ids: list[str] = []
        self.long_running_functions: list[str] = []
        self.quarantined_functions: list[str] = []
        self.has_dependents = False
        # Whether there is anything to tell, and whether it should not wait for more.
        self.is_due = self.is_urgent = False

    def add_reports(self, function: str, reports: Sequence[Report]) -> None:
        if reports:
            self.reports.append((function, reports))
            self.is_due = True

    def release_claims(self, function: str, claims: Collection[Claim]) -> None:
        self.add_reports(function, [build_unstarted_outcome(claim.key) for claim in claims])

    def take_update(self, load: Load, claim_number: int, *, is_stopping: bool) -> Update:
        self.update_number += 1
        update = Update(
            number=self.update_number,
            reports=self.reports,
            progress=self.progress,
            has_dependents=self.has_dependents,
            started_parent_ids=self.started_parent_ids,
            long_running_functions=self.long_running_functions,
            quarantined_functions=self.quarantined_functions,
            load=load,
            claim_number=claim_number,
            is_stopping=is_stopping,
        )
        self._reset()
        return update
