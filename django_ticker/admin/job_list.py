"""The job changelist: filters, search and pagination that stay fast with a million rows."""

from contextlib import suppress
from datetime import timedelta
from functools import cached_property
from typing import Any
from uuid import UUID

from django.contrib import admin
from django.contrib.admin.options import IncorrectLookupParameters
from django.contrib.admin.views.main import ChangeList
from django.core.paginator import Page, Paginator
from django.db.models import Q, QuerySet
from django.http import HttpRequest
from django.utils.translation import gettext_lazy as _

from django_ticker import clock
from django_ticker.choices import FINISHED, Status
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs.progress import get_progress_by_job
from django_ticker.jobs.results import read_outcomes
from django_ticker.models import CronTicker, Job
from django_ticker.monitoring import pagination
from django_ticker.monitoring.access import Access
from django_ticker.monitoring.statistics import get_function_names, get_queue_names
from django_ticker.text import is_storable
from django_ticker.validators import to_text


class LowerBound(int):
    def __str__(self) -> str:
        return f"{int(self)}+"


class JobPaginator(Paginator):  # type: ignore[type-arg]
    """Counts at most `SAMPLE_SIZE` rows."""

    object_list: Any

    @cached_property
    def _query(self) -> pagination.NewestFirstQuery:
        return pagination.NewestFirstQuery(self.object_list)

    @cached_property
    def count(self) -> int:
        count = len(self._query.sample)
        return count if count <= pagination.SAMPLE_SIZE else LowerBound(pagination.SAMPLE_SIZE)

    def page(self, number: int | str) -> Page:  # type: ignore[type-arg]
        end = (number := self.validate_number(number)) * self.per_page
        ids = self._query.get_ids(end)[end - self.per_page :]
        jobs = self.object_list.model._base_manager.filter_ids(ids)
        return Page(jobs.order_by("-pk"), number, self)


class JobChangeList(ChangeList):
    def get_results(self, request: HttpRequest) -> None:
        self.show_all = False
        super().get_results(request)
        page: Any = self.result_list if self.multi_page else self.paginator.page(1).object_list
        self.result_list = jobs = list(page.defer("arguments", "return_value", "metadata"))
        progress = get_progress_by_job([job.pk for job in jobs if job.status == Status.RUNNING])
        outcomes, names = read_outcomes(jobs), {}
        if Access.from_user(request.user).crons:
            crons = CronTicker.objects.filter_ids({job.cron_ticker_id for job in jobs})
            names = dict(crons.values_list("pk", "name"))
        for job in jobs:
            job.latest_progress, job.cron_name = progress.get(job.pk), names.get(job.cron_ticker_id)
            job.outcome = outcomes[job.pk]


def search_jobs(jobs: QuerySet[Job], term: str) -> QuerySet[Job]:
    if not (term := term.strip()):
        return jobs
    with suppress(ValueError):
        return jobs.filter(Q(pk=UUID(term)) | Q(key=term))
    if not is_storable(term):
        return jobs.none()
    functions = [name for name in get_function_names() if term.casefold() in name.casefold()]
    # The cheap `gt` comparison lets most rows skip the slow `icontains`.
    is_described = Q(description__gt="", description__icontains=term)
    return jobs.filter(Q(function__in=[*functions, term]) | Q(key=term) | is_described)


class JobFilter(admin.SimpleListFilter):
    parameter_name: str
    access: Access
    labels: dict[str, Any] = {}

    def get_options(self) -> dict[str, Any]:
        return dict(self.labels)

    def filter_jobs(self, jobs: Any, value: str) -> Any:
        return jobs.filter(**{self.parameter_name: value})

    def get_label(self, value: str) -> object:
        return value

    def lookups(self, request: HttpRequest, model_admin: Any) -> list[tuple[str, Any]]:
        """Also list an unknown value from the query string, so that the user can clear it."""
        self.access = Access.from_user(request.user)
        options, value = self.get_options(), self.value()
        if value is not None and value not in options:
            try:
                options[value] = self.get_label(to_text(value))
            except ValueError, TickerValidationError:
                raise IncorrectLookupParameters from None
        return list(options.items())

    def queryset(self, request: HttpRequest, queryset: QuerySet[Any]) -> Any:
        return queryset if (value := self.value()) is None else self.filter_jobs(queryset, value)


class StatusFilter(JobFilter):
    title, parameter_name = _("status"), "status"
    labels = dict(Status.choices)

    def filter_jobs(self, jobs: Any, value: str) -> Any:
        return jobs.filter_status(value)


class FunctionFilter(JobFilter):
    title, parameter_name = _("function"), "function"

    def get_options(self) -> dict[str, Any]:
        return {name: name for name in get_function_names(self.access)}


class QueueFilter(JobFilter):
    title, parameter_name = _("queue"), "queue_name"

    def get_options(self) -> dict[str, Any]:
        return {name: name for name in get_queue_names(self.access)}


class FinishedFilter(JobFilter):
    title, parameter_name = _("finished"), "hours"
    labels = {"1": _("In the last hour"), "24": _("In the last day"), "168": _("In the last week")}

    def get_label(self, value: str) -> object:
        raise IncorrectLookupParameters

    def filter_jobs(self, jobs: Any, value: str) -> Any:
        cutoff = clock.now() - timedelta(hours=int(value))
        return jobs.filter(status__in=FINISHED, finished_at__gte=cutoff)


class CronFilter(JobFilter):
    title, parameter_name = _("cron ticker"), "cron_ticker"

    def get_label(self, value: str) -> object:
        crons = CronTicker.objects.filter(pk=UUID(value))
        return (self.access.crons and crons.first()) or value


class GroupFilter(JobFilter):
    title, parameter_name = _("group"), "group_id"

    def get_label(self, value: str) -> object:
        return self.access.get_jobs().filter(pk=UUID(value)).first() or value


class WorkerFilter(JobFilter):
    title, parameter_name = _("worker"), "worker_id"

    def get_label(self, value: str) -> object:
        return UUID(value).hex[-8:]
