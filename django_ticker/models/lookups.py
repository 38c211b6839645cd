"""Lookups for long lists of ids, and for names and JSON on MySQL."""

from collections.abc import Iterable
from itertools import chain
from typing import Any
from uuid import UUID

from django.core.exceptions import EmptyResultSet
from django.db.models import F, Lookup, Value, lookups
from django.db.models.fields.json import JSONExact, JSONIn  # type: ignore[attr-defined]

from django_ticker import compat

_MATCH_CASE = "(CONVERT({} USING utf8mb4) COLLATE utf8mb4_bin)"
_IGNORE_CASE = "(CONVERT({} USING utf8mb4) COLLATE utf8mb4_general_ci)"


class IdIn(Lookup):
    """`field__in=ids`, without the 15 microseconds that the ORM spends on each value."""

    prepare_rhs = False

    def __init__(self, field: str, ids: Iterable[UUID | str | None]) -> None:
        # Only hex digits remain, so they are safe to inline in the statement.
        digits = (each.hex if isinstance(each, UUID) else UUID(each).hex for each in ids if each)
        super().__init__(F(field), "','".join(digits))

    def as_sql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        if not self.rhs:
            raise EmptyResultSet
        column, params = self.process_lhs(compiler, connection)
        return f"{column} IN ('{self.rhs}')", params


class _CaseInsensitive(Lookup):
    """On MySQL, `iexact` and its relatives follow the column's collation, which may be binary."""

    def process_lhs(self, compiler: Any, connection: Any, lhs: Any = None) -> tuple[str, Any]:
        sql, params = super().process_lhs(compiler, connection, lhs)
        return (_IGNORE_CASE.format(sql) if connection.vendor == "mysql" else sql), params


NAME_LOOKUPS = [
    type(f"Name{name}", (_CaseInsensitive, getattr(lookups, name)), {})
    for name in ("IExact", "IContains", "IStartsWith", "IEndsWith", "IRegex")
]
# Pickling a query finds each class by its name in this module.
NameIExact, NameIContains, NameIStartsWith, NameIEndsWith, NameIRegex = NAME_LOOKUPS


class DataExact(JSONExact):
    """On MySQL, compares values. Django compares text, and expects a space after each separator."""

    def as_mysql(self, compiler: Any, connection: Any) -> tuple[str, Any]:
        if self.rhs is None:
            return self.as_sql(compiler, connection)
        stored, stored_params = compiler.compile(self.lhs)
        value = self.rhs
        if not hasattr(value, "as_sql"):
            value = Value(value, self.lhs.output_field)
        operand, operand_params = compiler.compile(value)
        stored, operand = _MATCH_CASE.format(stored), _MATCH_CASE.format(operand)
        params = (*stored_params, *operand_params)
        if not compat.is_mariadb(connection):
            return f"CAST({stored} AS JSON) = CAST({operand} AS JSON)", params
        # JSON_EQUALS is null for values that are nested more than 32 levels deep.
        return f"COALESCE(JSON_EQUALS({stored}, {operand}), {stored} = {operand})", params * 2


class DataIn(JSONIn):  # type: ignore[misc]
    """On MySQL, compares each value as `DataExact` does."""

    def as_mysql(self, compiler: Any, connection: Any) -> Any:
        if not self.rhs_is_direct_value():
            return self.as_sql(compiler, connection)
        lookups = [DataExact(self.lhs, value) for value in self.rhs if value is not None]
        if not lookups:
            raise EmptyResultSet
        conditions, params = zip(*map(compiler.compile, lookups), strict=True)
        return f"({' OR '.join(conditions)})", tuple(chain.from_iterable(params))
