"""The context of one attempt, and the runner and loader that it depends on."""

import threading
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import cached_property
from typing import Any, TextIO, cast
from uuid import UUID

from django_ticker.context import Context, Progress
from django_ticker.db.types import Claim
from django_ticker.exceptions import JobCancelled, JobStopped
from django_ticker.execution.log_capture import JobLog
from django_ticker.jobs.loading import load_jobs
from django_ticker.jobs.results import CronInfo, get_cron_info, get_parent_result
from django_ticker.models import Job, Worker
from django_ticker.registry import FunctionSpec
from django_ticker.validators import Duration, to_duration

type ClaimKey = tuple[str, int]  # The value of `Claim.key`.


class JobContext(Context):
    """What `get_context()` returns in a job. Attributes that need a query are loaded lazily."""

    log: JobLog | None = None
    latest_progress: Progress | None = None

    def __init__(
        self,
        claim: Claim,
        spec: FunctionSpec,
        runner: JobRunner,
        job_loader: JobLoader,
        slot: int = 0,
    ) -> None:
        self.claim = claim
        self.spec = spec
        self.runner = runner
        self.job_loader = job_loader
        self.slot = slot  # The index of the executor's slot that runs it.

    @property
    def job_id(self) -> UUID:
        return UUID(self.claim.job_id)

    @property
    def retry_count(self) -> int:
        return self.claim.retry_count

    @property
    def is_last_attempt(self) -> bool:
        return self.claim.retry_count >= self.spec.get_retries(self.claim.retries)

    @property
    def scheduled_for(self) -> datetime:
        slot = datetime.fromisoformat(self.claim.scheduled_for).replace(tzinfo=UTC)
        return slot.astimezone(self.cron_info.zone)

    @property
    def previous_success(self) -> datetime | None:
        return self.cron_info.previous_success

    @cached_property
    def parent_result(self) -> Any:
        if not self.claim.has_parent_or_cron:
            return None
        return self.runner.run_query(lambda: get_parent_result(self.job_id))

    @cached_property
    def cron_info(self) -> CronInfo:
        if not self.claim.has_parent_or_cron:
            return CronInfo.get_default()
        return self.runner.run_query(lambda: get_cron_info(self.job_id))

    @property
    def cancelled(self) -> bool:
        return self.claim.key in self.runner.cancelled_keys

    @property
    def is_stopping(self) -> bool:
        return self.runner.is_stopping

    @property
    def output(self) -> TextIO:
        if self.log is None:
            self.log = JobLog(lambda: self.runner.report_progress(self))
        return cast(TextIO, self.log)

    def sleep(self, seconds: Duration) -> None:
        timeout = to_duration(seconds).total_seconds()
        if self.runner.wait_until(lambda: self.cancelled or self.runner.is_stop_forced, timeout):
            raise JobCancelled if self.cancelled else JobStopped

    def progress(self, done: float, total: float | None = None, message: str = "") -> None:
        self.latest_progress = Progress.from_values(done, total, message)
        self.runner.report_progress(self)


class JobRunner:
    """The hooks that an attempt calls. The worker's `Executor` and `InlineRunner` override them."""

    # The job runs alone in its process, on the main thread, so it may change process-wide state.
    is_isolated = False

    def __init__(self, worker: Worker) -> None:
        self.worker = worker
        self.cancelled_keys: frozenset[ClaimKey] = frozenset()
        self.is_stopping = self.is_stop_forced = False
        self._cancellation = threading.Condition()

    def set_cancelled_keys(self, keys: frozenset[ClaimKey]) -> None:
        with self._cancellation:
            self.cancelled_keys = keys
            self._cancellation.notify_all()

    def set_stopping(self, *, is_forced: bool) -> None:
        with self._cancellation:
            self.is_stopping, self.is_stop_forced = True, is_forced or self.is_stop_forced
            self._cancellation.notify_all()

    def wait_until(self, predicate: Callable[[], bool], timeout: float) -> bool:
        with self._cancellation:
            return self._cancellation.wait_for(predicate, timeout)

    def report_progress(self, context: JobContext) -> None:
        """Called when the job reports progress or writes to its log."""

    def record_error(self, context: JobContext, error: BaseException) -> None:
        """Called when the attempt fails with `error`."""

    def start_timer(self, context: JobContext, timeout: float) -> object:
        """Called just before an async function that has a timeout."""

    def call_with_timeout[T](
        self, context: JobContext, function: Callable[[], T], timeout: float
    ) -> T:
        """Call a sync `function`. Only an executor enforces `timeout`."""
        return function()

    def run_query[T](self, read: Callable[[], T]) -> T:
        """Call `read`, which queries the database. The caller may be on an event loop."""
        return read()

    def release_connections(self) -> bool:
        """Release this thread's connections, and return whether a transaction was left open."""
        return False


class JobLoader:
    """Loads the `Job` instances of a batch of claims in one query, when the first is needed."""

    def __init__(self, claims: Sequence[Claim]) -> None:
        self._claims = claims
        self._jobs: dict[str, Job] | None = None

    def has_loaded(self, claim: Claim) -> bool:
        return self._jobs is not None and claim.job_id in self._jobs

    def pop_job(self, claim: Claim) -> Job:
        """Raises `KeyError` if the job has been deleted."""
        if self._jobs is None:  # Not those with large arguments, which are loaded one at a time.
            self._jobs = _load_claimed_jobs(
                [each for each in self._claims if each.arguments is not None]
            )
        return self._jobs.pop(claim.job_id, None) or _load_claimed_jobs([claim])[claim.job_id]


def _load_claimed_jobs(claims: Sequence[Claim]) -> dict[str, Job]:
    return {job.pk.hex: job for job in load_jobs([each.job_id for each in claims])}
