"""SQLite. It allows one writer at a time, so a write transaction needs no row locks."""

import json
import sqlite3
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from typing import Any

from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.backends.signals import connection_created

from django_ticker.db.base import IS_UNPAUSED, JOBS, PARTITION_COLUMNS, Dialect
from django_ticker.db.session import LOCK_TIMEOUT_SECONDS, Session

_BUSY_TIMEOUT_SECONDS = 30


class SQLiteSession(Session):
    wakeup_check_seconds = 0.015
    has_concurrent_writers = False
    _data_version = None

    def apply_defaults(self) -> None:
        """Without these, a second writer makes web requests fail with "database is locked"."""
        options = self.connection.settings_dict["OPTIONS"]
        options.setdefault("transaction_mode", "IMMEDIATE")
        options.setdefault("timeout", _BUSY_TIMEOUT_SECONDS)
        if sqlite3.sqlite_version_info >= (3, 38):  # JSON is built in.
            # Django probes in a transaction, so system checks would now wait for the write lock.
            vars(self.connection.features)["supports_json_field"] = True
        if "journal_mode" not in options.get("init_command", "").lower():
            alias = self.connection.alias

            def enable_wal(connection: BaseDatabaseWrapper, **kwargs: Any) -> None:
                # The switch needs exclusive write access. If it fails, the next connection retries.
                if connection.alias == alias and connection.vendor == "sqlite":
                    with suppress(sqlite3.OperationalError):
                        connection.connection.execute("PRAGMA journal_mode = WAL")
                    if connection.settings_dict["NAME"] == connection.settings_dict["TEST"]["NAME"]:
                        # `test --parallel` copies the main file alone, while it is open.
                        connection.connection.execute("PRAGMA wal_autocheckpoint = 1")

            connection_created.connect(enable_wal, weak=False, dispatch_uid=f"{__name__}.{alias}")

    def get_worker_options(self, timeout: float) -> dict[str, Any]:
        return {"transaction_mode": "IMMEDIATE", "timeout": LOCK_TIMEOUT_SECONDS}

    def consume_wakeup(self) -> bool:
        with self.connection.wrap_database_errors:
            version = self.connection.connection.execute("PRAGMA data_version").fetchone()
        has_changed, self._data_version = version != self._data_version, version
        return bool(has_changed)

    def is_in_transaction(self) -> bool:
        return bool(self.connection.connection.in_transaction)

    def is_reusable(self, driver_connection: Any) -> bool:
        return True

    def needs_ping(self, driver_connection: Any, idle_seconds: float) -> bool:
        return False


class SQLite(Dialect):
    session_class = SQLiteSession

    # Statistics taken while few jobs were ready could make the planner choose another index.
    READY_JOBS_FROM_SQL = f"{JOBS} job INDEXED BY ticker_job_ready"

    def _scan_partitions(self) -> list[Any]:
        select_first = partial(self._select_first_ready_job, "job.rowid")
        function, queue_name = "head.function", "head.queue_name"
        next_heads = (
            select_first([function, queue_name], "AND job.limit_key > head.limit_key"),
            select_first([function], f"AND job.queue_name > COALESCE({queue_name}, '')"),
            select_first([], f"AND job.function > {function}"),
        )
        return self.execute(f"""WITH RECURSIVE heads(row_id) AS (
                SELECT ({select_first([], "")})
                UNION ALL SELECT COALESCE(({"), (".join(next_heads)}))
                FROM heads CROSS JOIN {JOBS} head ON head.rowid = heads.row_id
            ) SELECT {PARTITION_COLUMNS}, {IS_UNPAUSED} FROM heads CROSS JOIN {JOBS} job
            ON job.rowid = heads.row_id""")

    def build_id_condition(
        self, hex_ids: Collection[str], column: str = "id"
    ) -> tuple[str, list[str]]:
        return f"{column} IN (SELECT value FROM json_each(%s))", [json.dumps(list(hex_ids))]


DIALECT = SQLite
