"""The ORM's writes to jobs and crons, made safe for use alongside running workers."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from copy import copy
from typing import Any
from uuid import UUID

from django_ticker.db import get_dialect
from django_ticker.db.transactions import atomic, iter_batches, transactional
from django_ticker.exceptions import TickerValidationError
from django_ticker.jobs.edits import list_id_batches, lock_and_evaluate, mark_stored
from django_ticker.models.base import BulkOptions, Ticker, TickerQuerySet
from django_ticker.validators import to_uuid


class Writer[T: Ticker](ABC):
    """The steps of each write. `JobWriter` and `CronWriter` supply those that differ."""

    model: Any

    def save_instance(self, ticker: T, save: Callable[..., None], options: dict[str, Any]) -> None:
        """Implement `Model.save(**options)`. `save` is Django's own method."""
        named = options.get("update_fields")
        is_new = ticker._state.adding and not options.get("force_update") and named is None
        if is_new or ticker.pk is None or options.get("force_insert"):
            with self.wrap_insert([ticker], BulkOptions()):
                save(**options)
            return
        with atomic():
            (stored,) = self.lock_instances(self.model, [to_uuid(ticker.pk)]).values()
            only = None if named is None else ticker.get_attnames(named)
            fields = self.merge_instance(ticker, stored, only)
            mark_stored(ticker)  # Otherwise Django would insert it.
            save(**options | {"update_fields": fields})
            self.finish_edits([stored], fields)

    def validate_save(self, ticker: T) -> None:
        """Raise what `save()` would raise, given the rows that are stored now."""
        if not ticker._state.adding and (stored := self.model.objects.filter(pk=ticker.pk).first()):
            self.merge_instance(copy(ticker), stored)
        else:
            self.validate_insert(ticker)

    @transactional
    def update_queryset(self, rows: TickerQuerySet[T], values: dict[str, Any]) -> int:
        changes = lock_and_evaluate(rows, values, self.lock_ids)
        for ids in iter_batches(changes):
            batch = list(self.model.objects.filter_ids(ids).order_by("pk"))
            fields = {name for row in batch for name in self.apply_changes(row, changes[row.pk])}
            self.write_edits(batch, fields)
        return len(changes)

    @transactional
    def delete_queryset(self, rows: TickerQuerySet[T]) -> tuple[int, dict[str, int]]:
        totals = Counter[str]()
        for counts in self.delete_batches(list_id_batches(rows)):
            totals.update(counts)
        return totals.total(), dict(totals)

    def write_edits(self, locked: Collection[T], fields: Collection[str]) -> None:
        if fields:
            rows = [{name: getattr(ticker, name) for name in ("id", *fields)} for ticker in locked]
            get_dialect().update(self.model, rows)
        self.finish_edits(locked, fields)

    def lock_instances(self, model: Any, ids: Collection[UUID]) -> dict[UUID, T]:
        """Lock and load rows of `model`, which may be a proxy. Raise if one is missing."""
        stored: dict[UUID, T] = {}
        for batch in iter_batches(sorted(ids)):
            self.lock_chains(batch)
            rows = model.objects.filter(pk__in=batch).order_by("pk").lock_rows()
            stored |= {row.pk: row for row in rows}
        if missing := set(ids) - stored.keys():
            name = model._meta.verbose_name
            raise TickerValidationError(f"There is no {name} with the id {min(missing)}.")
        return stored

    def lock_chains(self, ids: Collection[UUID]) -> None:  # noqa: B027
        """Take the locks that must precede those of `lock_instances`."""

    def validate_insert(self, ticker: T, /) -> None:  # noqa: B027
        """Raise if a stored row prevents inserting `ticker`."""

    def validate_editable(self, stored: T) -> None:  # noqa: B027
        """Raise if the state of `stored` forbids changing its options."""

    def find_name_conflict(self, tickers: Sequence[T]) -> tuple[int, TickerValidationError] | None:
        """Return the index of the first ticker whose name is taken, and its error."""
        return None

    @abstractmethod
    def prepare_instance(self, ticker: T, /, *, require_function: bool) -> None:
        """Validate a new ticker and set its derived fields."""

    @abstractmethod
    def insert_instances(self, prepared: Sequence[T]) -> list[T]:
        """Insert without the ORM. Return the stored ticker that stands for each one."""

    @abstractmethod
    def wrap_insert(
        self, tickers: Sequence[T], options: BulkOptions
    ) -> AbstractContextManager[dict[str, Any]]:
        """Surround the ORM's insert, and yield the arguments for Django's `bulk_create()`."""

    @abstractmethod
    def lock_ids(self, ids: Collection[UUID], /) -> object: ...

    @abstractmethod
    def merge_instance(self, ticker: T, stored: T, only: Collection[str] | None = None) -> set[str]:
        """Apply the changes made to `ticker` to the locked `stored`. Return the fields to write."""

    @abstractmethod
    def apply_changes(self, stored: T, changes: dict[str, Any], /) -> set[str]:
        """Validate `changes` and apply them in memory. Return the fields to write."""

    @abstractmethod
    def finish_edits(self, tickers: Collection[T], fields: Collection[str], /) -> None:
        """Apply the side effects of having written `fields`."""

    @abstractmethod
    def delete_batches(self, id_batches: list[list[UUID]]) -> Iterator[dict[str, int]]:
        """Yield the number of deleted rows by model label."""
