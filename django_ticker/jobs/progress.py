"""Stores and reads the progress that running jobs report."""

from collections.abc import Collection, Mapping
from typing import Any
from uuid import UUID

from django_ticker.context import Progress
from django_ticker.db import get_dialect
from django_ticker.db.transactions import atomic
from django_ticker.models import JobProgress


def store_progress(by_job: Mapping[str, Progress]) -> None:
    rows = [JobProgress(job_id=UUID(pk), **by_job[pk]._asdict()) for pk in sorted(by_job)]
    supports_target = get_dialect().connection.features.supports_update_conflicts_with_target
    with atomic():
        JobProgress.objects.bulk_create(
            rows,
            update_conflicts=True,
            update_fields=Progress._fields,
            unique_fields=["job"] if supports_target else None,
        )


def get_progress_by_job(job_ids: Collection[UUID]) -> dict[UUID, Progress]:
    rows = JobProgress.objects.filter(pk__in=job_ids).values_list("pk", *Progress._fields)
    return {pk: Progress(_to_int(done), _to_int(total), text) for pk, done, total, text in rows}


def _to_int(number: Any) -> Any:
    """Convert only a float that has no fractional part."""
    return int(number) if number is not None and number.is_integer() else number
