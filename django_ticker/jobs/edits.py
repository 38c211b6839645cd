"""Finds, validates and merges the changes in an edit of a stored job or cron."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any
from uuid import UUID

from django.db import connections, transaction
from django.db.models import DateTimeField, ExpressionWrapper, F, Model, QuerySet
from django.db.models.functions import Cast

from django_ticker.db.transactions import iter_id_batches
from django_ticker.exceptions import TickerValidationError
from django_ticker.models.base import Ticker, ValuesById, get_database_alias
from django_ticker.text import format_value


def is_copy(ticker: Ticker) -> bool:
    """Whether a new instance was loaded from another row. Call it before assigning an id."""
    loaded = ticker.loaded
    return bool(loaded and (not ticker.pk or loaded.get("id", ticker.pk) != ticker.pk))


def mark_stored(ticker: Ticker) -> None:
    ticker._state.adding, ticker._state.db = False, get_database_alias()


def is_different(left: object, right: object) -> bool:
    """Unlike `!=`, distinguish 1, 1.0 and True, which JSON stores differently."""
    if left != right:
        return True
    if isinstance(left, dict) and isinstance(right, dict):
        return any(is_different(value, right[name]) for name, value in left.items())
    if isinstance(left, list) and isinstance(right, list):
        return any(map(is_different, left, right, strict=True))
    return isinstance(left, int | float) and type(left) is not type(right)


def find_changes(instance: Ticker, stored: Ticker, names: Iterable[str]) -> dict[str, Any]:
    """Return the values of those `names` that were changed since `instance` was loaded."""
    values, loaded, replaced = vars(instance), instance.loaded or {}, instance.replaced or {}

    def get_baseline(name: str) -> object:
        current = getattr(stored, name)
        is_rolled_back = name in replaced and not is_different(replaced[name], current)
        return current if is_rolled_back else loaded.get(name, current)

    return {
        name: values[name]
        for name in names
        if name in values and is_different(values[name], get_baseline(name))
    }


def select_editable(
    stored: Ticker, changes: Mapping[str, Any], editable: Collection[str], hints: Mapping[str, str]
) -> dict[str, Any]:
    """Return the changes to `editable` fields. Raise if any other differs from the stored value."""
    for name, value in changes.items():
        if name not in editable and value != (current := getattr(stored, name)):
            field = stored._meta.get_field(name).name
            message = (
                f"{field} of {stored.pk} cannot be changed from {format_value(current)} to "
                f"{format_value(value)}. {hints.get(name, 'The scheduler sets it, so omit it.')}"
            )
            raise TickerValidationError({field: message})
    return {name: value for name, value in changes.items() if name in editable}


def list_id_batches(rows: QuerySet[Any]) -> list[list[UUID]]:
    """Read all the matching ids before any write, which could change what matches."""
    if rows.db != get_database_alias():
        raise ValueError(
            f"using() must name the ticker's database {get_database_alias()!r}, got {rows.db!r}."
        )
    return list(iter_id_batches(rows))


def lock_and_evaluate(
    rows: QuerySet[Any], values: Mapping[str, Any], lock_ids: Callable[[list[UUID]], object]
) -> dict[UUID, dict[str, Any]]:
    """Lock the rows of a `QuerySet.update()`. Return the new values of those that still match."""
    # Raises Django's own errors, for a slice, an unknown field, a join or an aggregate.
    checked = {name: value if _is_expression(value) else F(name) for name, value in values.items()}
    QuerySet.update(rows.none(), **checked)
    locked_ids = set[UUID]()
    for ids in list_id_batches(rows) if values else ():
        lock_ids(ids)
        locked_ids.update(ids)
    given = dict(zip(rows.model.get_attnames(values), values.values(), strict=True))
    changes = {pk: row for pk, row in _evaluate_values(rows, given).items() if pk in locked_ids}
    for pk, row in changes.items():
        row_values = {
            name: value[pk] for name, value in row.items() if isinstance(value, ValuesById)
        }
        if any(map(_is_expression, row_values.values())):
            row_values = _evaluate_values(rows.model._base_manager.filter(pk=pk), row_values)[pk]
        row.update(row_values)
    return changes


def _evaluate_values(rows: QuerySet[Any], values: Mapping[str, Any]) -> dict[UUID, dict[str, Any]]:
    """Return each row's `values`, with expressions computed by the database."""
    expressions = {
        name: _cast_to_field(value, rows.model._meta.get_field(name))
        for name, value in values.items()
        if _is_expression(value)
    }
    literals = {
        name: value.pk if isinstance(value, Model) and name.endswith("_id") else value
        for name, value in values.items()
    }
    return {
        pk: literals | dict(zip(expressions, results, strict=True))
        for pk, *results in rows.order_by("pk").values_list("pk", *expressions.values())
    }


def _cast_to_field(expression: Any, field: Any) -> Any:
    # MySQL returns a datetime parameter as text. Elsewhere a cast could lose precision.
    if isinstance(field, DateTimeField) and connections[get_database_alias()].vendor == "mysql":
        return Cast(expression, field)
    return ExpressionWrapper(expression, field)


def _is_expression(value: object) -> bool:
    return hasattr(value, "resolve_expression")


def merge_changes[T: Ticker](
    instance: T,
    stored: T,
    changes: Mapping[str, Any],
    only: Collection[str] | None,
    edit: Callable[[T, dict[str, Any]], set[str]],
) -> set[str]:
    """Edit the locked row, and make the instance match it. Return the fields to write.

    A change that `only` leaves out stays on the instance, for a later save.
    """
    applied = {name: changes[name] for name in changes if only is None or name in only}
    # An instance that was never loaded has defaults in its other fields, not changes.
    unsaved = {name: changes[name] for name in changes.keys() - applied} if instance.loaded else {}
    before = {name: getattr(stored, name) for name in applied}
    written = edit(stored, applied)
    values = vars(instance)
    values.update({field.attname: getattr(stored, field.attname) for field in stored._meta.fields})
    instance.snapshot_fields()
    values.update(unsaved)
    if before:
        instance.replaced = before | (instance.replaced or {})
        transaction.on_commit(instance.replaced.clear, get_database_alias())
    return written - unsaved.keys()
