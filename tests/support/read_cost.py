"""Measures how much a database reads, without timing it."""

from django.db import connection

from django_ticker.db import get_dialect


def measure_read_cost(operation):
    """Steps of SQLite's virtual machine, or the rows and index entries that a server read."""
    if connection.vendor == "sqlite":
        steps = []
        connection.connection.set_progress_handler(lambda: steps.append(1), 1)
        operation()
        connection.connection.set_progress_handler(None, 1)
        return len(steps)
    sql = "SHOW SESSION STATUS LIKE 'Rows_read'"
    if connection.vendor == "postgresql":
        get_dialect().execute("ANALYZE django_ticker_job")
        sql = """SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables
            WHERE relname = 'django_ticker_job'"""
    before = int(get_dialect().execute(sql)[0][-1])
    operation()
    return int(get_dialect().execute(sql)[0][-1]) - before
