"""`CronTicker`: a named schedule, and the cursor that moves along it."""

from contextlib import suppress
from datetime import timedelta
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, Self
from uuid import UUID

from asgiref.sync import sync_to_async
from django.db import models
from django.db.models import Q
from django.db.models.functions import Lower
from django.db.models.lookups import Exact
from django.utils.translation import gettext_lazy as _

from django_ticker import clock
from django_ticker.choices import Catchup, ClockGap, Overlap
from django_ticker.conf import conf
from django_ticker.cron import Cron, Frequency
from django_ticker.exceptions import TickerValidationError, attach_field_error
from django_ticker.models.base import Ticker, TickerQuerySet, collect_errors, operations
from django_ticker.models.fields import DataField, InstantField, NameField, SecondsField
from django_ticker.models.indexes import build_index
from django_ticker.models.job import Job, JobManager
from django_ticker.options import CRON_OPTIONS, read_option
from django_ticker.template_safety import alters_data
from django_ticker.text import is_storable
from django_ticker.validators import MAX_NAME_LENGTH

# Crons that share a schedule share its parsed form.
_parse_cron = lru_cache(maxsize=4096)(
    lambda expression, zone, gap, start: Cron(expression, zone, on_clock_gap=gap, start_at=start)
)


class CronQuerySet(TickerQuerySet["CronTicker"]):
    def find_by_name(self, text: str) -> CronTicker | None:
        """Find by name or id. Case is ignored unless that would match several crons."""
        if not is_storable(name := text.strip()):
            return None
        with suppress(ValueError):
            return self.filter(Q(pk=UUID(name)) | Q(name=name)).first()
        if exact := self.filter(name=name).first():
            return exact
        matches = self.filter(Exact(Lower("name"), name.lower()))[:2]
        return matches[0] if len(matches) == 1 else None


class CronTicker(Ticker):
    """A named schedule that stores a job, its occurrence, for each slot of `expression`.

    `expression` is read in `time_zone`, between `start_at` and `end_at`, while `is_enabled`.
    `overlap` applies while an earlier occurrence is unfinished, `catchup` to slots that are over
    `missed_after` late, and `on_clock_gap` to slots that daylight saving time skips. `jitter` is
    the maximum delay added to a slot. With no success for `expect_success_within`, it is overdue.

    Set by the scheduler: `next_run_at`, `error` (why it can't be scheduled) and `occurrences`.
    """

    name = NameField(_("name"), max_length=MAX_NAME_LENGTH, unique=True, blank=True)
    expression = models.CharField(_("expression"), max_length=1000)
    time_zone = models.CharField(
        _("time zone"), max_length=64, blank=True, default="", db_default=""
    )
    is_enabled = models.BooleanField(_("enabled"), default=True, db_default=True)
    overlap = models.CharField(
        _("overlap"),
        max_length=5,
        choices=Overlap,
        default=Overlap.ALLOW,
        db_default=Overlap.ALLOW,
        blank=True,
    )
    catchup = models.CharField(_("catch-up"), max_length=4, choices=Catchup, null=True, blank=True)
    missed_after = SecondsField(_("missed after"), null=True, blank=True)
    on_clock_gap = models.CharField(
        _("if the clock skips a slot"),
        max_length=4,
        choices=ClockGap,
        default=ClockGap.SKIP,
        db_default=ClockGap.SKIP,
        blank=True,
    )
    start_at = InstantField(_("start at"), null=True, blank=True)
    end_at = InstantField(_("end at"), null=True, blank=True)
    jitter = SecondsField(_("jitter"), null=True, blank=True)
    expect_success_within = SecondsField(_("expect success within"), null=True, blank=True)
    created_at = InstantField(_("created"), default=clock.model_now, editable=False)

    # The cursor: no slot before it is still to be stored. Null asks a worker to set it.
    next_run_at = InstantField(_("next run"), null=True, editable=False)
    # The end of a clock gap that contains a slot before the cursor.
    next_gap_at = InstantField(null=True, editable=False)
    # When the cursor was last reset, and in which time zone.
    counts_from = InstantField(null=True, editable=False)
    cursor_zone = models.CharField(max_length=64, default="", db_default="", editable=False)
    # Past its end, or retired.
    is_dormant = models.BooleanField(default=False, db_default=False, editable=False)
    # The overlap queue has waiting occurrences.
    has_line = models.BooleanField(default=False, db_default=False, editable=False)
    error = models.TextField(_("error"), default="", db_default="", editable=False)
    overdue_since = InstantField(null=True, editable=False)
    pruned_until = InstantField(null=True, editable=False)

    # For a declared cron: the latest declaration, and the fields that an operator has changed.
    is_declared = models.BooleanField(default=False, db_default=False, editable=False)
    declaration = DataField(null=True, editable=False)
    edited_fields = DataField(null=True, editable=False)
    undeclared_since = InstantField(null=True, editable=False)
    is_retired = models.BooleanField(_("retired"), default=False, db_default=False, editable=False)

    OPTIONS = tuple(dict.fromkeys((*Ticker.OPTIONS, *CRON_OPTIONS)))
    DEFINITION = ("expression", "arguments", *OPTIONS)
    SCHEDULE = ("expression", "time_zone", "on_clock_gap", "start_at", "end_at", "is_enabled")
    CURSOR = ("next_run_at", "next_gap_at", "is_dormant", "counts_from", "cursor_zone", "error")
    TRACKED_FIELDS = frozenset({"id", "name", "next_run_at", *DEFINITION})

    was_just_paused = False

    objects: ClassVar[Any] = CronQuerySet.as_manager()

    if TYPE_CHECKING:
        occurrences: JobManager

    class Meta:
        verbose_name = _("cron ticker")
        verbose_name_plural = _("cron tickers")
        base_manager_name = "objects"
        # Each lets a worker find the few crons that need it without reading the others.
        indexes = [
            build_index("ticker_cron_due", "next_run_at", is_enabled=True, is_dormant=False),
            build_index("ticker_cron_gap", "next_gap_at"),
            build_index("ticker_cron_line", "id", has_line=True),
            build_index("ticker_cron_watched", "expect_success_within"),
            build_index("ticker_cron_declared", "id", is_declared=True),
        ]

    def __str__(self) -> str:
        return self.name

    def _normalize_own_fields(self, errors: dict[str, list[str]]) -> None:
        for name in ("start_at", "end_at"):
            if name not in errors and (value := getattr(self, name)):
                setattr(self, name, clock.to_model_datetime(value))
        if "function" not in errors:
            with collect_errors(errors):
                self.name = read_option("name", self.name or self.generated_name)
        self._normalize_schedule(errors)

    @classmethod
    def from_schedule(cls, **given: Any) -> Self:
        """Return an unsaved cron that has only a validated schedule."""
        cron, errors = cls(expression=given.pop("expression", "")), dict[str, list[str]]()
        for name, value in given.items():
            with collect_errors(errors):
                setattr(cron, name, read_option(name, value))
        cron._normalize_schedule(errors)
        if errors:
            raise TickerValidationError(errors)
        return cron

    def _normalize_schedule(self, errors: dict[str, list[str]]) -> None:
        with collect_errors(errors):
            given: object = self.expression
            cron = given.at() if isinstance(given, Frequency) else given
            cron = cron if isinstance(cron, Cron) else Cron(self.expression)
            self.expression, self.time_zone = cron.expression, cron.time_zone or self.time_zone
            if cron.on_clock_gap != ClockGap.SKIP:
                self.on_clock_gap = cron.on_clock_gap
            if cron.start_at and not self.start_at:
                self.start_at = clock.to_model_datetime(clock.to_utc(cron.start_at, cron.zone))
            if not errors.keys() & self.SCHEDULE:
                with attach_field_error("expression"):
                    self.cron.next_after(clock.now())
        has_bounds = self.start_at and self.end_at and not errors.keys() & {"start_at", "end_at"}
        if has_bounds and clock.to_utc(self.end_at) < clock.to_utc(self.start_at):  # type: ignore[operator]
            message = f"end_at ({self.end_at}) must not be before start_at ({self.start_at})."
            errors["end_at"] = [message]

    @property
    def cron(self) -> Cron:
        zone = self.time_zone or conf.TIME_ZONE.key
        return _parse_cron(self.expression, zone, self.on_clock_gap, clock.to_utc(self.start_at))

    @property
    def catchup_policy(self) -> str:
        return self.catchup or conf.CATCHUP

    @property
    def effective_missed_after(self) -> timedelta:
        """How late a slot may be before it counts as missed."""
        default = timedelta(seconds=5 if self.cron.has_seconds else 60)
        return self.missed_after or conf.MISSED_AFTER or default

    @property
    def generated_name(self) -> str:
        return f"{self.function[:180]}-{self.id.hex[-8:]}"

    @alters_data
    def pause(self) -> bool:
        """Stop scheduling, and cancel unclaimed occurrences. Return False if already paused."""
        return operations.perform_action("pause", self)

    @alters_data
    def resume(self) -> bool:
        """Schedule slots again, starting now. Return False if the cron was not paused."""
        return operations.perform_action("resume", self)

    @alters_data
    def reset_to_code(self) -> bool:
        """Discard operators' edits to a declared cron. Return False if there were none."""
        return operations.perform_action("reset_to_code", self)

    @alters_data
    def run_now(self) -> Job:
        """Store and return an extra occurrence, due now. `overlap` may queue or skip it."""
        return operations.run_cron_now(self.pk, clock.now())

    @alters_data
    def backfill(self, start: Any, end: Any, *, force: bool = False) -> list[Job]:
        """Run the slots from `start` to `end` that have not run, oldest first, one at a time.

        Returns their occurrences. Raises `TickerValidationError` if the period is invalid, or if
        its history has been pruned and `force` is False.
        """
        return operations.backfill_cron(self.pk, start, end, clock.now(), force=force)

    @alters_data
    async def apause(self) -> bool:
        """The async form of `pause()`."""
        return await sync_to_async(self.pause)()

    @alters_data
    async def aresume(self) -> bool:
        """The async form of `resume()`."""
        return await sync_to_async(self.resume)()

    @alters_data
    async def arun_now(self) -> Job:
        """The async form of `run_now()`."""
        return await sync_to_async(self.run_now)()
