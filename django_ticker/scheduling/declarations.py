"""Compares a stored cron with what the code declares."""

from collections.abc import Collection
from datetime import datetime, timedelta
from typing import Any

from django_ticker import clock
from django_ticker.exceptions import TickerValidationError
from django_ticker.models import CronTicker
from django_ticker.registry import CronSpec


def build_declared_cron(spec: CronSpec) -> CronTicker:
    """Return `spec` as a validated, unsaved cron."""
    cron = CronTicker(name=spec.name, is_declared=True, edited_fields=[], **spec.fields)
    cron.normalize(require_function=True)
    cron.declaration = get_definition(cron)
    return cron


def get_definition(cron: CronTicker) -> dict[str, Any]:
    """Return the current values of the declarable fields, as JSON values."""
    return {name: _to_json_value(getattr(cron, name)) for name in CronTicker.DEFINITION}


def _to_json_value(value: object) -> object:
    if isinstance(value, datetime):
        return clock.to_utc(value).isoformat()
    if isinstance(value, timedelta):
        return value.total_seconds()
    return str.__str__(value) if isinstance(value, str) else value


def find_differences(cron: CronTicker) -> dict[str, tuple[Any, Any]]:
    """Return the declared and the stored value of each field in which they differ."""
    declared = cron.declaration or {}
    return {
        name: (declared[name], value)
        for name, value in get_definition(cron).items()
        if name in declared and declared[name] != value
    }


def record_edits(cron: CronTicker, changed: Collection[str]) -> None:
    """Exempt the `changed` fields from reconciliation, unless they equal the declaration."""
    if "name" in changed:
        message = f"name cannot be changed to {cron.name!r}: the cron is declared in code."
        raise TickerValidationError({"name": f"{message} Rename it there."})
    edited = set(cron.edited_fields or ()).difference(changed)
    cron.edited_fields = sorted(edited | (find_differences(cron).keys() & set(changed)))
