"""Transactions, batches and row locks. The lock order is crons, chain roots, other jobs."""

import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import wraps
from itertools import batched
from typing import Any
from uuid import UUID

from django import db
from django.db import transaction
from django.db.models import QuerySet

from django_ticker import compat
from django_ticker.db import get_dialect
from django_ticker.db.errors import ErrorKind, classify_error, is_transient
from django_ticker.models import CronTicker, Job

BATCH_SIZE = 1000
_MAX_DEADLOCK_RETRIES = 4
_RETRY_SECONDS = 0.25


@contextmanager
def atomic() -> Iterator[None]:
    dialect = get_dialect()
    is_outermost = not dialect.connection.in_atomic_block
    with transaction.atomic(dialect.connection.alias):
        if is_outermost:
            dialect.session.configure_transaction()
        yield


def transactional[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Run `function` in a transaction. Retry it on contention, unless it is in an outer one."""

    @wraps(function)
    def run_in_transaction(*args: P.args, **kwargs: P.kwargs) -> R:
        dialect = get_dialect()
        for _ in range(0 if dialect.connection.in_atomic_block else _MAX_DEADLOCK_RETRIES):
            try:
                with atomic():
                    return function(*args, **kwargs)
            except db.OperationalError as error:
                is_contention = classify_error(error) == ErrorKind.CONTENTION
                if not (is_contention and dialect.session.has_concurrent_writers):
                    raise
        with atomic():
            return function(*args, **kwargs)

    return run_in_transaction


def iter_batches[T](items: Iterable[T]) -> Iterator[tuple[T, ...]]:
    return batched(items, BATCH_SIZE, strict=False)


def read_by_ids(rows: Any, ids: Iterable[UUID | None], field: str = "pk") -> list[Any]:
    """Evaluate the query set `rows` for each batch of `ids`, and concatenate the results."""
    return [row for batch in iter_batches(ids) for row in rows.filter_ids(batch, field)]


def update_by_ids(model: Any, ids: Iterable[UUID], /, **values: Any) -> None:
    for batch in iter_batches(ids):
        model.objects.filter_ids(batch).update_unchecked(**values)


def iter_id_batches(rows: QuerySet[Any], size: int = BATCH_SIZE) -> Iterator[list[UUID]]:
    """Yield the ids of `rows` by keyset pagination, so that callers can change or delete them."""
    if compat.is_sliced(rows):
        yield from map(list, batched(rows.values_list("pk", flat=True), size, strict=False))
        return
    ids = rows.order_by("pk").values_list("pk", flat=True)
    batch = list(ids[:size])
    while batch:
        yield batch
        batch = list(ids.filter(pk__gt=batch[-1])[:size]) if len(batch) == size else []


def lock_crons(cron_ids: Collection[UUID], *, skip: bool = False) -> set[UUID]:
    """Return the ids that were locked. Call this before locking any of those crons' jobs."""
    return _lock_by_id(CronTicker.objects, cron_ids, skip=skip)


def lock_roots(root_ids: Collection[UUID], *, skip: bool = False) -> set[UUID]:
    """Return the ids that were locked. A root's lock serializes all changes to its chain."""
    return _lock_by_id(Job.objects, root_ids, skip=skip)


def _lock_by_id(manager: Any, ids: Collection[UUID], *, skip: bool) -> set[UUID]:
    batches = map(manager.filter_ids, iter_batches(sorted(ids)))
    return {pk for rows in batches for pk in rows.order_by("pk").lock_ids(skip=skip)}


def lock_jobs(ids: Collection[UUID | str], *fields: str, skip: bool = False) -> list[Any]:
    """Lock jobs, after the roots of their chains, and read `fields` of each as a named tuple."""
    jobs = Job.objects.filter_ids(ids)
    root_ids = dict(jobs.filter(root_id__isnull=False).values_list("pk", "root_id"))
    if root_ids:
        locked_ids = lock_roots(set(root_ids.values()), skip=skip)
        if skip and (skipped_ids := [pk for pk in root_ids if root_ids[pk] not in locked_ids]):
            jobs = jobs.exclude(pk__in=skipped_ids)
    return list(jobs.order_by("pk").lock_rows(skip=skip).values_list(*fields, named=True))


def call_with_retries[T](function: Callable[[], T]) -> T:
    """Call `function` until it raises no transient error. Inside a transaction, call it once."""
    connection = get_dialect().connection
    while True:
        try:
            return function()
        except db.Error as error:
            if connection.in_atomic_block or not is_transient(error):
                raise
            if classify_error(error) == ErrorKind.UNAVAILABLE:
                connection.close()
            time.sleep(_RETRY_SECONDS)
