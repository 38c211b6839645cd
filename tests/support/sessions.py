"""An integer that is stored in a database session, and the server-wide read-only switch."""

from contextlib import contextmanager

from django.db import connection

_SET_MARKER = {
    "postgresql": "SET ticker.marker = '{}'",
    "mysql": "SET @marker = {}",
    "sqlite": "PRAGMA analysis_limit = {}",
}
_GET_MARKER = {
    "postgresql": "SELECT current_setting('ticker.marker', true)",
    "mysql": "SELECT @marker",
    "sqlite": "PRAGMA analysis_limit",
}


def run_sql(sql):
    """Return the first row, if the statement has a result."""
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.fetchone() if cursor.description else None


def get_marker_statement(marker):
    return _SET_MARKER[connection.vendor].format(marker)


def set_marker(marker):
    run_sql(get_marker_statement(marker))


def get_marker():
    """Return 0 in a new session."""
    return int(run_sql(_GET_MARKER[connection.vendor])[0] or 0)


def get_unprivileged_login():
    """Return database settings for a user that `read_only_period()` applies to."""
    if connection.vendor != "mysql":
        return {}
    run_sql("CREATE USER IF NOT EXISTS unprivileged@'127.0.0.1'")
    run_sql(f"GRANT ALL ON `{connection.settings_dict['NAME']}`.* TO unprivileged@'127.0.0.1'")
    return {"USER": "unprivileged"}


@contextmanager
def read_only_period():
    def set_read_only(value):
        if connection.vendor == "mysql":
            run_sql(f"SET GLOBAL read_only = {value}")
        else:
            run_sql("SET default_transaction_read_only = off")
            run_sql(f"ALTER SYSTEM SET default_transaction_read_only = {value}")
            run_sql("SELECT pg_reload_conf()")

    set_read_only("on")
    try:
        yield
    finally:
        set_read_only("off")
