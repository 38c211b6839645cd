"""Writes rows in bulk, without model instances. `shared` holds the values common to all rows."""

from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from itertools import batched
from typing import Any, ClassVar, NamedTuple
from uuid import UUID

from django.db import DatabaseError, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.models import Model

from django_ticker import clock
from django_ticker.db.session import Session
from django_ticker.db.types import Row
from django_ticker.models.fields import ExactEncoder

type FieldNames = tuple[str, ...]
type Values = Sequence[Sequence[Any]]

MAX_STATEMENT_CHARACTERS = 2 * 1024 * 1024
_MAX_STATEMENT_ROWS = 5000

encode_json = ExactEncoder().encode

# Per process, because each job has a new connection object and so a new dialect.
_column_cache: dict[object, list[Column]] = {}
_insert_sql_cache: dict[object, str] = {}


class Column(NamedTuple):
    quoted_name: str
    db_type: str
    adapter: Callable[[Any], Any] | None  # Converts a field's value to a statement parameter.


class Chunk(NamedTuple):
    """The adapted values of the rows that one statement writes."""

    model: type[Model]
    names: FieldNames
    rows: Values


class BulkWriter:
    session_class: ClassVar[type[Session]]

    SKIP_DUPLICATES_TEMPLATE = "ON CONFLICT DO NOTHING"
    ADAPTERS: ClassVar[dict[str, Callable[[Any], Any]]] = {
        "UUIDField": lambda value: value.hex if isinstance(value, UUID) else value,
        "DateTimeField": lambda value: str(clock.to_utc(value).replace(tzinfo=None)),
        "DurationField": lambda value: round(value.total_seconds() * 1e6),
        "JSONField": encode_json,
    }

    def __init__(self, connection: BaseDatabaseWrapper) -> None:
        self.connection = connection
        self.session = self.session_class(connection)
        self.adapt_datetime: Callable[[datetime], str] = self.ADAPTERS["DateTimeField"]

    def execute(self, sql: str, params: Sequence[Any] = ()) -> list[Any]:
        with self.connection.cursor() as cursor:
            try:
                cursor.execute(sql, params)
            except DatabaseError:
                # As in the ORM, so that catching the error can't lead to a partial commit.
                if self.connection.in_atomic_block:
                    self.connection.set_rollback(True)
                raise
            return list(cursor.fetchall()) if self._has_result_set(cursor) else []

    def execute_prepared(self, sql: str, params: Sequence[Any]) -> list[Any]:
        """Run a frequent statement, which the dialect may prepare."""
        return self.execute(sql, params)

    def allow_abort(self) -> AbstractContextManager[None]:
        """Prepare statements in an atomic block that the caller repeats after an error."""
        return nullcontext()

    def prepare_in_transactions(self) -> AbstractContextManager[None]:
        """Prepare statements in any transaction, and leave its settings as they were."""
        return nullcontext()

    def _has_result_set(self, cursor: Any) -> bool:
        return bool(cursor.description)

    def atomic(self) -> transaction.Atomic:
        return transaction.atomic(self.connection.alias, savepoint=False)

    def insert(
        self,
        model: type[Model],
        shared: Row,
        rows: Sequence[Row],
        *,
        skip_duplicates: bool = False,
        wake: bool = False,
    ) -> None:
        """Insert `rows` atomically. With `wake`, notify idle workers on commit."""
        if len(rows) == 1:
            row = shared | rows[0]
            sql = self._build_insert_sql(model, tuple(row), skip_duplicates)
            self._insert_row(sql, self._adapt_row(model, row), wake)
        elif rows:
            with self.atomic():
                for chunk in self._iter_chunks(model, rows):
                    self.insert_chunk(chunk, shared, skip_duplicates)
                if wake:
                    self.session.wake_workers()

    def try_insert_row(self, model: type[Model], row: Row) -> bool:
        """Return False if `row` is a duplicate, or if the database lacks this fast path."""
        return False

    def update(self, model: type[Model], rows: Sequence[Row]) -> None:
        """Write each of `rows`, whose first key must be `id`. The caller holds their locks."""
        for chunk in self._iter_chunks(model, rows):
            self.update_chunk(chunk)

    def _insert_row(self, sql: str, params: list[Any], wake: bool) -> None:
        self._check_row_size(params)
        self.execute(sql, params)

    def insert_chunk(self, chunk: Chunk, shared: Row, skip_duplicates: bool) -> None:
        shared_values = self._adapt_row(chunk.model, shared)
        sql = self._build_insert_sql(chunk.model, (*shared, *chunk.names), skip_duplicates)
        with self.connection.cursor() as cursor:
            cursor.executemany(sql, [[*shared_values, *row] for row in chunk.rows])

    def update_chunk(self, chunk: Chunk) -> None:
        sql = self._build_update_sql(chunk)
        with self.connection.cursor() as cursor:
            cursor.executemany(sql, [[*values, pk] for pk, *values in chunk.rows])

    def _build_update_sql(self, chunk: Chunk) -> str:
        """Return the statement for one row. Its last parameter is the id."""
        columns = self._get_columns(chunk.model, chunk.names[1:])
        assignments = ", ".join(f"{column.quoted_name} = %s" for column in columns)
        return f"UPDATE {chunk.model._meta.db_table} SET {assignments} WHERE id = %s"

    def _build_insert_sql(
        self, model: type[Model], names: FieldNames, skip_duplicates: bool, source: str = ""
    ) -> str:
        if (key := (type(self), model, names, skip_duplicates, source)) not in _insert_sql_cache:
            columns = ", ".join(column.quoted_name for column in self._get_columns(model, names))
            source = source or f"VALUES ({build_placeholders(names)})"
            if skip_duplicates:
                source += " " + self.SKIP_DUPLICATES_TEMPLATE.format(pk=model._meta.pk.column)
            _insert_sql_cache[key] = f"INSERT INTO {model._meta.db_table} ({columns}) {source}"
        return _insert_sql_cache[key]

    def _get_columns(self, model: type[Model], names: FieldNames) -> list[Column]:
        if (key := (type(self), model, names)) not in _column_cache:
            _column_cache[key] = [self._build_column(model._meta.get_field(name)) for name in names]
        return _column_cache[key]

    def _build_column(self, field: Any) -> Column:
        # Drop the length: a cast to varchar(n) would truncate a long value instead of raising.
        db_type = field.db_type(self.connection).partition("(")[0]
        field_type = (field.target_field if field.is_relation else field).get_internal_type()
        quoted_name = self.connection.ops.quote_name(field.column)
        return Column(quoted_name, db_type, self.ADAPTERS.get(field_type))

    def _adapt_row(self, model: type[Model], row: Row) -> list[Any]:
        columns = self._get_columns(model, tuple(row))
        return [
            value if value is None or column.adapter is None else column.adapter(value)
            for column, value in zip(columns, row.values(), strict=True)
        ]

    def _iter_chunks(self, model: type[Model], rows: Sequence[Row]) -> Iterator[Chunk]:
        names = tuple(rows[0]) if rows else ()
        for batch in batched(rows, _MAX_STATEMENT_ROWS, strict=False):
            columns = [
                [None if (value := row[name]) is None else adapter(value) for row in batch]
                if (adapter := column.adapter)
                else [row[name] for row in batch]
                for name, column in zip(names, self._get_columns(model, names), strict=True)
            ]
            for values in self.split_by_size(list(zip(*columns, strict=True)), columns):
                yield Chunk(model, names, values)

    def split_by_size[R: Sequence[Any]](self, rows: list[R], columns: Values) -> Iterator[list[R]]:
        """Yield `rows` in chunks that each fit one statement, measured by the text in `columns`."""
        if self._is_within_size_limit(columns):
            yield rows
        elif half := len(rows) // 2:
            yield from self.split_by_size(rows[:half], [column[:half] for column in columns])
            yield from self.split_by_size(rows[half:], [column[half:] for column in columns])
        else:
            self._check_row_size(rows[0])
            yield rows

    def _is_within_size_limit(self, columns: Values) -> bool:
        return count_characters(columns) <= MAX_STATEMENT_CHARACTERS

    def _check_row_size(self, values: Sequence[Any]) -> None:
        """Raise `DataError` if the server can't receive a row with these values."""


def build_placeholders(params: Sized) -> str:
    return ", ".join(["%s"] * len(params))


def count_characters(columns: Values) -> int:
    return sum([len(value) for column in columns for value in column if type(value) is str])
