"""`Job`, and its two proxies."""

from datetime import datetime, timedelta
from typing import TYPE_CHECKING, ClassVar, Self

from asgiref.sync import sync_to_async
from django.db import models
from django.db.models import Q
from django.utils.translation import gettext_lazy as _

from django_ticker import clock
from django_ticker.choices import FINISHED, Kind, OnConflict, Origin, RunCondition, Status
from django_ticker.context import Progress
from django_ticker.models.base import Ticker, TickerQuerySet, operations
from django_ticker.models.fields import CronField, DataField, InstantField, NameField
from django_ticker.models.indexes import PartialIndex, build_index, build_unique
from django_ticker.template_safety import alters_data
from django_ticker.validators import MAX_NAME_LENGTH

if TYPE_CHECKING:
    from django.db.models.fields.related_descriptors import RelatedManager

    from django_ticker.models.attempt import Attempt

IS_OCCURRENCE = Q(origin__gt="")


class JobQuerySet(TickerQuerySet["Job"]):
    def filter_status(self, status: str) -> Self:
        """Filter by `status`, with the condition that selects its partial index."""
        jobs = self.filter(status=status)
        return jobs.filter(finished_at__isnull=False) if status in FINISHED else jobs


class JobManager(models.Manager["Job"].from_queryset(JobQuerySet)):  # type: ignore[misc]
    def __init__(self, scope: Q | None = None) -> None:
        super().__init__()
        self._scope = scope

    def get_queryset(self) -> JobQuerySet:
        jobs: JobQuerySet = super().get_queryset()
        return jobs if self._scope is None else jobs.filter(self._scope)


class Job(Ticker):
    """One call of a function, including its retries.

    Editable until it is claimed: `function`, `arguments` (a dict by parameter name), `run_after`,
    `queue_name`, `priority`, `retries`, `retry_intervals`, `timeout` and `run_condition`. An option
    that is None uses the function's value. `description` and `metadata` are always editable;
    `key` and `parent` only on a new job.

    Set by the scheduler: `status` and its `reason`, `retry_count`, `return_value`, `cron_ticker`,
    `scheduled_for` (the slot, or the first due time), `created_at`, `started_at`, `finished_at`
    and `attempt_logs`.
    """

    status = models.CharField(
        _("status"),
        max_length=10,
        choices=Status,
        default=Status.SCHEDULED,
        db_default=Status.SCHEDULED,
        editable=False,
    )
    reason = models.TextField(_("reason"), default="", db_default="", editable=False)
    run_after = InstantField(_("run after"), default=clock.model_now, blank=True)
    retry_count = models.IntegerField(_("retries used"), default=0, db_default=0, editable=False)
    metadata = DataField(_("metadata"), default=dict, blank=True)
    # How many of `arguments` were passed by position. Null means that all were passed by name.
    positional_count = models.SmallIntegerField(null=True, editable=False)
    return_value = DataField(_("return value"), null=True, editable=False)
    scheduled_for = InstantField(_("scheduled for"), null=True, editable=False)
    created_at = InstantField(_("created"), default=clock.model_now, editable=False)
    started_at = InstantField(_("started"), null=True, editable=False)
    finished_at = InstantField(_("finished"), null=True, editable=False)

    # The claim. An outcome counts only while the status, the worker and this number match.
    worker_id = models.UUIDField(null=True, editable=False)
    claims = models.IntegerField(default=0, db_default=0, editable=False)
    interruptions = models.IntegerField(default=0, db_default=0, editable=False)

    # Keys and limits.
    key = NameField(_("key"), max_length=MAX_NAME_LENGTH, null=True, blank=True)
    key_hash = NameField(max_length=32, null=True, editable=False)
    key_held_until = InstantField(null=True, editable=False)
    limit_key = NameField(max_length=32, default="", db_default="", editable=False)

    # Chains and groups.
    parent = models.ForeignKey(
        "self",
        models.CASCADE,
        verbose_name=_("parent"),
        related_name="children",
        null=True,
        blank=True,
        db_index=False,
    )
    run_condition = models.CharField(
        _("run condition"), max_length=24, choices=RunCondition, null=True, blank=True
    )
    root_id = models.UUIDField(null=True, editable=False)
    has_children = models.BooleanField(default=False, db_default=False, editable=False)
    kind = models.CharField(max_length=8, choices=Kind, default="", db_default="", editable=False)
    # The nearest group that waits for this job, and the job's index in that group's results.
    group_id = models.UUIDField(null=True, editable=False)
    position = models.IntegerField(null=True, editable=False)

    # Occurrences.
    cron_ticker = CronField(
        "django_ticker.CronTicker",
        models.DO_NOTHING,  # Deleting a cron detaches its history in one statement.
        verbose_name=_("cron ticker"),
        related_name="occurrences",
        null=True,
        editable=False,
        db_index=False,
        # The cron's lock does a constraint's work, without a trigger that every job would pay for.
        db_constraint=False,
    )
    origin = models.CharField(
        max_length=6, choices=Origin, default="", db_default="", editable=False
    )
    # While it is unfinished, the occurrences in its cron's overlap queue wait.
    is_exclusive = models.BooleanField(default=False, db_default=False, editable=False)
    # On an unfinished `returned` row: the cron whose occurrence returned that work.
    active_cron_id = models.UUIDField(null=True, editable=False)

    OPTIONS = (*Ticker.OPTIONS, "run_after", "metadata", "key", "run_condition")
    TRACKED_FIELDS = frozenset(
        {"id", "arguments", "status", "parent_id", "cron_ticker_id", *OPTIONS}
    )

    # The policy that validation assumes if another job holds the key.
    on_conflict: str = OnConflict.KEEP

    objects: ClassVar[JobManager] = JobManager()

    if TYPE_CHECKING:
        children: RelatedManager[Job]
        attempt_logs: RelatedManager[Attempt]

    class Meta:
        verbose_name = _("job")
        verbose_name_plural = _("jobs")
        base_manager_name = "objects"
        indexes = [
            # Claims, and finding the queue partitions to claim from.
            PartialIndex(
                fields=["function", "queue_name", "limit_key", "-priority", "run_after", "id"],
                condition=Q(status="ready"),
                name="ticker_job_ready",
            ),
            # The next job to become due.
            build_index("ticker_job_scheduled", "run_after", status="scheduled"),
            # A worker's jobs, and those that count against `concurrency`.
            build_index("ticker_job_running", "worker_id", status="running"),
            # Counting and listing the jobs that wait for others.
            build_index("ticker_job_waiting", "id", status="waiting"),
            # Pruning and statistics.
            build_index("ticker_job_finished", "status", "finished_at", finished_at__isnull=False),
            # A job's children.
            build_index("ticker_job_parent", "parent"),
            # A whole chain.
            build_index("ticker_job_root", "root_id"),
            # Whether a group has ended, and how.
            build_index("ticker_job_group", "group_id", "status"),
            # A cron's unfinished occurrences, and its last success.
            build_index("ticker_job_cron", "cron_ticker", "status", "scheduled_for"),
            # Listing and counting occurrences.
            PartialIndex(
                fields=["id", "status"], condition=IS_OCCURRENCE, name="ticker_job_occurrence"
            ),
            # A cron's unfinished returned work. Without the status, no update touches it on MySQL.
            build_index("ticker_job_active_cron", "active_cron_id"),
            # Cancelling by key.
            build_index("ticker_job_key", "key"),
        ]
        constraints = [
            build_unique("ticker_job_one_per_slot", "cron_ticker", "scheduled_for"),
            build_unique("ticker_job_one_per_key", "key_hash"),
        ]

    def __str__(self) -> str:
        return self.description or self.function or self.get_kind_display()

    def _normalize_own_fields(self, errors: dict[str, list[str]]) -> None:
        if "run_after" not in errors:
            due_at: datetime | timedelta = self.run_after or timedelta(0)
            self.run_after = clock.to_model_datetime(
                clock.now() + due_at if isinstance(due_at, timedelta) else due_at
            )

    @property
    def is_finished(self) -> bool:
        """Whether `status` is succeeded, failed, cancelled or skipped."""
        return self.status in FINISHED

    @property
    def duration(self) -> timedelta | None:
        """The duration of the last attempt, or None unless the job has run and finished."""
        if self.started_at is None or self.finished_at is None:
            return None
        return clock.to_utc(self.finished_at) - clock.to_utc(self.started_at)

    @property
    def progress(self) -> Progress | None:
        """The latest progress that the function reported, or None. Each access makes a query."""
        return operations.get_progress_by_job([self.pk]).get(self.pk)

    def descendants(self) -> JobQuerySet:
        """Return the job's children at every depth, ordered by id."""
        return operations.get_descendants(self)

    @alters_data
    def cancel(self) -> bool:
        """Cancel the job, or ask it to stop if it is running. Return False if it had finished."""
        return operations.perform_action("cancel", self)

    @alters_data
    def run_now(self) -> bool:
        """Make the job due now. Return False if its status was not `scheduled`."""
        return operations.perform_action("run_now", self)

    @alters_data
    def retry(self) -> bool:
        """Run a finished job again, with its retries restored. Return whether it will run."""
        return operations.perform_action("retry", self)

    @alters_data
    async def acancel(self) -> bool:
        """The async form of `cancel()`."""
        return await sync_to_async(self.cancel)()

    @alters_data
    async def arun_now(self) -> bool:
        """The async form of `run_now()`."""
        return await sync_to_async(self.run_now)()

    @alters_data
    async def aretry(self) -> bool:
        """The async form of `retry()`."""
        return await sync_to_async(self.retry)()


class TimeTicker(Job):
    """A job that runs once, at a given time."""

    objects: ClassVar[JobManager] = JobManager(Q(origin=""))

    class Meta:
        proxy = True
        verbose_name = _("time ticker")
        verbose_name_plural = _("time tickers")


class CronOccurrence(Job):
    """The job stored for one slot of a cron."""

    objects: ClassVar[JobManager] = JobManager(IS_OCCURRENCE)

    class Meta:
        proxy = True
        verbose_name = _("occurrence")
        verbose_name_plural = _("occurrences")
