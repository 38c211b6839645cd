"""Completion on SQLite."""

from collections.abc import Sequence

from django.db import transaction

from django_ticker.db.base import JOBS, format_timestamp
from django_ticker.db.completion.base import CompletionWriter, Success, has_logs
from django_ticker.models import Worker


class SQLiteCompletionWriter(CompletionWriter):
    def store_successes(self, successes: Sequence[Success], worker: Worker) -> Sequence[Success]:
        """Without logs, nothing needs reading first: the update itself is fenced."""
        if has_logs(successes):
            return super().store_successes(successes, worker)
        rows = [
            (format_timestamp(each[2]), format_timestamp(each[3]), each[4], each[0], each[1])
            for each in successes
        ]
        # The unary plus stops the planner from using any index but the primary key.
        sql = f"""UPDATE {JOBS}
            SET status = 'succeeded', started_at = %s, finished_at = %s, return_value = %s
            WHERE id = %s AND claims = %s AND +worker_id = '{worker.id.hex}'
            AND +status = 'running' AND NOT has_children"""
        connection = self.dialect.connection
        block = transaction.atomic(connection.alias, savepoint=len(rows) > 1)
        with block, connection.cursor() as cursor:
            cursor.executemany(sql, rows)
            if cursor.rowcount in (0, len(rows)):
                return () if cursor.rowcount else successes
            # The count does not say which rows this call stored, and which an earlier one did.
            connection.set_rollback(True)
        return super().store_successes(successes, worker)


WRITER_CLASS = SQLiteCompletionWriter
