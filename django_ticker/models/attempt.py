"""Per-job data in separate tables, because an `atomic` job's transaction writes the job's row."""

from uuid import uuid7

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_ticker.choices import Result
from django_ticker.models.base import PrimaryModel
from django_ticker.models.fields import InstantField
from django_ticker.models.job import Job


class Attempt(PrimaryModel):
    """One run of a job, with its `result`, `error`, `traceback` and `log`: see `job.attempt_logs`.

    A successful run that logged nothing has no row. `claim` orders a job's attempts.
    """

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    job = models.ForeignKey(Job, models.CASCADE, related_name="attempt_logs")
    claim = models.IntegerField()
    retry_count = models.IntegerField(_("retries used"))
    result = models.CharField(_("result"), max_length=11, choices=Result)
    error = models.TextField(_("error"), blank=True)
    exception_class = models.TextField(blank=True)
    traceback = models.TextField(_("traceback"), blank=True)
    log = models.TextField(_("log"), blank=True)
    worker = models.TextField(_("worker"), blank=True)
    started_at = InstantField(_("started"))
    finished_at = InstantField(_("finished"))

    class Meta(PrimaryModel.Meta):
        verbose_name = _("attempt")
        verbose_name_plural = _("attempts")
        default_permissions = ("view",)
        ordering = ("claim",)

    def __str__(self) -> str:
        return self.error or self.result


class JobExtension(PrimaryModel):
    # Without a constraint, writing this row takes no lock on the job's row.
    job = models.OneToOneField(
        Job, models.CASCADE, primary_key=True, related_name="+", db_constraint=False
    )

    class Meta(PrimaryModel.Meta):
        abstract = True


class JobProgress(JobExtension):
    done = models.FloatField()
    total = models.FloatField(null=True)
    message = models.TextField()

    def __str__(self) -> str:
        return f"{self.done} of {self.total}"


class CancelRequest(JobExtension):
    """Asks the worker of a running job to stop it."""

    def __str__(self) -> str:
        return f"Cancel {self.job_id}"
