"""The enums that are stored in the database. A change to a value or label needs a migration."""

from django.db.models import TextChoices
from django.utils.translation import gettext_lazy as _


class Status(TextChoices):
    """A job's state. `WAITING` is for a parent or an earlier occurrence, `SCHEDULED` for a time."""

    WAITING = "waiting", _("Waiting")
    SCHEDULED = "scheduled", _("Scheduled")
    READY = "ready", _("Ready")
    RUNNING = "running", _("Running")
    SUCCEEDED = "succeeded", _("Succeeded")
    FAILED = "failed", _("Failed")
    CANCELLED = "cancelled", _("Cancelled")
    SKIPPED = "skipped", _("Skipped")


UNCLAIMED = (Status.WAITING, Status.SCHEDULED, Status.READY)
UNFINISHED = (*UNCLAIMED, Status.RUNNING)
FINISHED = (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED, Status.SKIPPED)


class RunCondition(TextChoices):
    """The state of its parent in which a child job runs. Otherwise the child is skipped."""

    ON_SUCCESS = "on_success", _("When the parent succeeds")
    ON_FAILURE = "on_failure", _("When the parent fails")
    ON_CANCELLED = "on_cancelled", _("When the parent is cancelled")
    ON_FAILURE_OR_CANCELLED = "on_failure_or_cancelled", _("When the parent fails or is cancelled")
    ON_ANY_COMPLETED = "on_any_completed", _("When the parent ends, unless skipped")
    IN_PROGRESS = "in_progress", _("When the parent starts")


class Overlap(TextChoices):
    """What a cron does at a slot while an earlier occurrence is unfinished."""

    ALLOW = "allow", _("Run beside the earlier one")
    SKIP = "skip", _("Skip the new one")
    WAIT = "wait", _("Run once when the earlier one ends")


class Catchup(TextChoices):
    """Which of a cron's missed slots run after downtime."""

    ONCE = "once", _("Run the latest missed slot")
    SKIP = "skip", _("Run no missed slot")
    ALL = "all", _("Run every missed slot")


class ClockGap(TextChoices):
    """What a cron does with a slot whose local time does not exist, because of a DST change."""

    SKIP = "skip", _("Skip it")
    RUN = "run", _("Run it when the gap ends")


class Origin(TextChoices):
    """What created an occurrence. A time ticker has no origin."""

    SLOT = "slot", _("Its schedule")
    MANUAL = "manual", _("A request")


class Kind(TextChoices):
    """Rows that aggregate other jobs and run no function. An ordinary job has no kind."""

    GROUP = "group", _("Group")
    RETURNED = "returned", _("Returned work")


class OnConflict(TextChoices):
    KEEP = "keep"
    REPLACE = "replace"


class Result(TextChoices):
    """How one attempt ended."""

    SUCCEEDED = "succeeded", _("Succeeded")
    FAILED = "failed", _("Failed")
    CANCELLED = "cancelled", _("Cancelled")
    SKIPPED = "skipped", _("Skipped")
    SNOOZED = "snoozed", _("Snoozed")
    INTERRUPTED = "interrupted", _("Interrupted")
    STOPPED = "stopped", _("Stopped at shutdown")
    UNSTARTED = "unstarted", _("Released before it started")


class SkipReason(TextChoices):
    """The scheduler's own reasons for skipping a job."""

    OVERLAP = "overlap"
    CATCHUP_SKIP = "catchup-skip"
    CLOCK_CHANGE = "clock-change"
    CONDITION = "condition"
