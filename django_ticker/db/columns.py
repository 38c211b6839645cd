"""Selects a model's fields in raw SQL, with the values that the ORM would return."""

from collections.abc import Sequence
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model


class SelectList:
    """The columns of some fields. `sql` is the text that follows SELECT."""

    def __init__(
        self, connection: BaseDatabaseWrapper, model: type[Model], names: Sequence[str]
    ) -> None:
        self._connection = connection
        self._converters: list[tuple[int, Any, Any]] = []
        columns = []
        for index, name in enumerate(names):
            field: Any = model._meta.get_field(name)
            column = field.get_col(model._meta.db_table)
            converters = connection.ops.get_db_converters(column) + column.get_db_converters(
                connection
            )
            self._converters += [(index, converter, column) for converter in converters]
            # The connection's wall time would be ambiguous in a fold.
            is_zoned = (
                field.get_internal_type() == "DateTimeField"
                and connection.features.supports_timezones
            )
            columns.append(
                connection.ops.quote_name(field.column) + " AT TIME ZONE 'UTC'" * is_zoned
            )
        self.sql = ", ".join(columns)

    def convert_row(self, row: Sequence[Any]) -> list[Any]:
        values = list(row)
        for index, converter, column in self._converters:
            if values[index] is not None:
                values[index] = converter(values[index], column, self._connection)
        return values
