"""MariaDB and MySQL."""

import math
from collections.abc import Sequence
from typing import Any

from django.db import DatabaseError, DataError

from django_ticker import compat
from django_ticker.db import bulk
from django_ticker.db.base import (
    IS_UNPAUSED,
    JOBS,
    PARTITION_COLUMNS,
    READY_INDEX_KEY,
    Dialect,
)
from django_ticker.db.bulk import Chunk, Values
from django_ticker.db.session import Session

_TRANSACTION_IN_PROGRESS = 1568
# The most bytes that one character of a parameter takes in a statement, with a margin.
_MAX_BYTES_PER_CHARACTER = 8
# Parameters up to this size fit any usable `max_allowed_packet`.
_SMALL_STATEMENT_CHARACTERS = 16 * 1024
# Up to this many partitions are read with a round trip each.
_MAX_SEEKS = 16


class MySQLSession(Session):
    poll_seconds = 0.1  # MySQL has no notifications to wake a worker.

    def get_worker_options(self, timeout: float) -> dict[str, Any]:
        timeouts = ("connect_timeout", "read_timeout", "write_timeout")
        return {"isolation_level": "read committed"} | dict.fromkeys(timeouts, math.ceil(timeout))

    def configure_worker_connection(self, timeout: float, *, listens: bool) -> None:
        with self.connection.cursor() as cursor:
            cursor.execute(
                "SET innodb_lock_wait_timeout = 1, lock_wait_timeout = 1"
            )  # The minimum.
            if compat.is_mariadb(self.connection):
                # Release the locks of a worker that is suspended in a transaction.
                cursor.execute("SET idle_transaction_timeout = %s", [math.ceil(timeout)])

    def is_in_transaction(self) -> bool:
        # MySQL lacks `@@in_transaction`, but both servers reject this inside a transaction.
        try:
            with self.connection.cursor() as cursor:
                cursor.execute("SET TRANSACTION READ WRITE")
        except DatabaseError as error:
            if error.args[0] != _TRANSACTION_IN_PROGRESS:
                raise
            return True
        return False

    def is_reusable(self, driver_connection: Any) -> bool:
        return True


class MySQL(Dialect):
    session_class = MySQLSession

    CURRENT_TIME_SQL = "UTC_TIMESTAMP(6)"
    JOB_ID_HEX_SQL = "REPLACE(job.id, '-', '')"
    READY_JOBS_FROM_SQL = f"{JOBS} job FORCE INDEX (ticker_job_ready)"
    SKIP_LOCKED_SQL = "FOR UPDATE SKIP LOCKED"
    # Unlike INSERT IGNORE, this takes the exclusive lock at once, so that two transactions that
    # insert the same duplicate don't deadlock.
    SKIP_DUPLICATES_TEMPLATE = "ON DUPLICATE KEY UPDATE {pk} = {pk}"
    LOCKS_INDEX_ENTRIES = True

    def _scan_partitions(self) -> list[Any]:
        heads: list[Any] = []
        head = self._seek_after([], "")
        while head and len(heads) < _MAX_SEEKS:
            heads.append(head)
            function, queue_name, limit_key, *_ = head
            # A function with `limit_by` has an empty key only until a worker has assigned one.
            head = (
                (limit_key and self._seek_after([function, queue_name], limit_key))
                or self._seek_after([function], queue_name or "")
                or self._seek_after([], function)
            )
        return self._group_partitions() if head else heads

    def _seek_after(self, prefix: Sequence[str], after: str) -> Any:
        """Return the first ready job whose index column after `prefix` is greater than `after`."""
        condition = f"AND job.{READY_INDEX_KEY[len(prefix)]} > %s"
        columns = f"{PARTITION_COLUMNS}, {IS_UNPAUSED}"
        sql = self._select_first_ready_job(columns, ["%s"] * len(prefix), condition)
        return next(iter(self.execute(sql, [*prefix, after])), None)

    def _group_partitions(self) -> list[Any]:
        """One statement for any number. The server may read the index entry of every ready job."""
        key = "job.status, job.function, job.queue_name, job.limit_key"
        return self.execute(f"""SELECT {PARTITION_COLUMNS}, {IS_UNPAUSED} FROM (
                SELECT {key}, MAX(job.priority) AS priority, MIN(job.run_after) AS run_after
                FROM {self.READY_JOBS_FROM_SQL} WHERE job.status = 'ready' GROUP BY {key}
            ) job""")

    def _get_max_packet_bytes(self) -> int:
        return int(self.execute("SELECT @@max_allowed_packet")[0][0])

    def _is_within_size_limit(self, columns: Values) -> bool:
        character_count = bulk.count_characters(columns)
        return character_count <= _SMALL_STATEMENT_CHARACTERS or character_count <= min(
            bulk.MAX_STATEMENT_CHARACTERS, self._get_max_packet_bytes() // _MAX_BYTES_PER_CHARACTER
        )

    def _check_row_size(self, values: Sequence[Any]) -> None:
        # The server disconnects on an oversized packet, which would be classified as an outage.
        if self._is_within_size_limit([values]):
            return
        max_bytes, literal = self._get_max_packet_bytes(), self.connection.connection.literal
        size = sum(len(literal(value)) for value in values if type(value) is str) + 4096
        if size > max_bytes:
            raise DataError(
                f"A row of {size:,} bytes exceeds max_allowed_packet "
                f"({max_bytes:,} bytes). Raise that server setting, or store less."
            )

    def update_chunk(self, chunk: Chunk) -> None:
        # One statement, because `executemany` would make a round trip for each row.
        columns = [column.quoted_name for column in self._get_columns(chunk.model, chunk.names)]
        table = "SELECT " + ", ".join(f"%s AS {column}" for column in columns)
        table += f" UNION ALL SELECT {bulk.build_placeholders(columns)}" * (len(chunk.rows) - 1)
        assignments = [f"target.{column} = source.{column}" for column in columns[1:]]
        sql = f"""UPDATE ({table}) source
            STRAIGHT_JOIN {chunk.model._meta.db_table} target FORCE INDEX (PRIMARY)
            ON target.id = source.id SET {", ".join(assignments)}"""
        self.execute(sql, [value for row in chunk.rows for value in row])


DIALECT = MySQL
