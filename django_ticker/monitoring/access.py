"""Which models a user may view, for pages and responses that combine several models."""

from dataclasses import dataclass
from typing import Any, Self

from django.db.models import Q

from django_ticker.models import Job
from django_ticker.models.job import IS_OCCURRENCE, JobQuerySet


@dataclass(frozen=True)
class Access:
    """The models whose rows may be shown. The default, for the command line, is all of them."""

    time_tickers: bool = True
    occurrences: bool = True
    crons: bool = True
    workers: bool = True
    gates: bool = True

    @classmethod
    def from_user(cls, user: Any) -> Self:
        """As in the admin, the `change` permission includes `view`."""
        models = ("timeticker", "cronoccurrence", "cronticker", "worker", "gate")
        prefixes = ("django_ticker.view_", "django_ticker.change_")
        return cls(*(any(user.has_perm(prefix + model) for prefix in prefixes) for model in models))

    @property
    def functions(self) -> bool:
        """Whether the registered functions may be listed."""
        return self.time_tickers or self.crons

    def allows_job(self, job: Job) -> bool:
        return self.occurrences if job.origin else self.time_tickers

    def get_jobs(self) -> JobQuerySet:
        jobs: JobQuerySet = Job.objects.all()
        if self.time_tickers == self.occurrences:
            return jobs if self.time_tickers else jobs.none()
        return jobs.filter(IS_OCCURRENCE if self.occurrences else Q(origin=""))


FULL_ACCESS = Access()
