"""Finds the newest rows under any filter, without extra indexes that would slow every insert.

With a million jobs, a bad query plan takes a second. So the matches are sampled first: a small
set is sorted, and a large one is read by scanning the primary key index backward.
"""

from functools import cached_property
from typing import Any
from uuid import UUID

from django.db.models import Case, QuerySet, When
from django.db.models.functions import Coalesce

from django_ticker import compat

SAMPLE_SIZE = 5000
RECENT_ROW_COUNT = 20_000
MAX_SORTED_ROWS = 100_000


class NewestFirstQuery:
    def __init__(self, rows: QuerySet[Any], before: UUID | None = None) -> None:
        self._range = {"pk__lt": before} if before else {}
        self._rows = rows.filter(**self._range).order_by().values_list("pk", flat=True)

    @cached_property
    def sample(self) -> list[UUID]:
        """Up to `SAMPLE_SIZE + 1` matching ids, unordered."""
        return list(self._rows[: SAMPLE_SIZE + 1])

    def get_ids(self, count: int) -> list[UUID]:
        if len(self.sample) <= SAMPLE_SIZE:
            return sorted(self.sample, reverse=True)[:count]
        model = self._rows.model
        table = model._meta.concrete_model._base_manager.filter(**self._range).order_by("-pk")
        scan = model._default_manager.filter(**self._range).order_by("-pk")
        scan = scan.values_list("pk", flat=True)
        if where := compat.get_filter_condition(self._rows):
            # The planner cannot choose another index for a condition inside CASE.
            scan = scan.filter(Case(When(where, then=True), default=False))
        cutoff = table.values_list("pk", flat=True)[RECENT_ROW_COUNT : RECENT_ROW_COUNT + 1].first()
        recent_ids = list((scan.filter(pk__gte=cutoff) if cutoff else scan)[:count])
        if len(recent_ids) == count or not cutoff:
            return recent_ids
        if self._rows[:MAX_SORTED_ROWS].count() == MAX_SORTED_ROWS:
            return list(scan[:count])
        # COALESCE forces a sort of the matches instead of a primary key scan.
        return list(self._rows.order_by(Coalesce("pk", "pk").desc())[:count])
