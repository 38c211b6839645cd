"""Classifies database errors by their codes.

The exception class is not enough: MySQL raises `OperationalError` for an outage, an unstorable
character and a missing column alike, and PostgreSQL raises `InternalError` while it is read-only.
"""

import sqlite3
from enum import Enum, auto

from django import db


class ErrorKind(Enum):
    # A deadlock or a lock timeout. The connection is still usable.
    CONTENTION = auto()
    # The server is down, read-only or out of a resource. A new connection may succeed later.
    UNAVAILABLE = auto()
    # The values are invalid, so the same statement will fail again.
    DATA = auto()
    # Anything else, such as a missing column or a statement timeout. One row may cause it.
    OTHER = auto()


# Prefixes of SQLSTATE codes.
_POSTGRESQL_CODES = {
    ErrorKind.CONTENTION: ("40001", "40P01", "55P03"),
    # Connection, read-only, session timeout, login, no database, resources, shutdown, I/O.
    ErrorKind.UNAVAILABLE: ("08", "25006", "25P03", "25P04", "28", "3D", "53", "57P", "58"),
    # Invalid data, constraints, size limits, and exceptions that triggers raise.
    ErrorKind.DATA: ("22", "23", "54", "P0"),
}
_MYSQL_READ_ONLY_CODES = (1290, 1792, 1836)
_MYSQL_CODES = {
    ErrorKind.CONTENTION: {1020, 1205, 1213, 3572},
    ErrorKind.UNAVAILABLE: {
        *range(2000, 2100),  # The client library's errors: no connection, or a lost one.
        *(1053, 1152, 1154, 1156, 1158, 1159, 1160, 1161, 1184, 1927, 4031),  # Disconnected.
        *(1040, 1044, 1045, 1047, 1049, 1129, 1203, 1226),  # Connection refused.
        *_MYSQL_READ_ONLY_CODES,
        *(1021, 1037, 1038, 1041, 1114, 1180),  # Out of disk or memory.
    },
    ErrorKind.DATA: {
        *(1267, 1270, 1271, 1300, 1366),  # A character that the column's character set lacks.
        *(1118, 1153, 1301),  # Too large.
        *(1265, 1292, 1644, 3140, 3157),  # An invalid value, or a trigger's SIGNAL.
    },
}
_SQLITE_CODES = {
    ErrorKind.CONTENTION: {sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED},
    ErrorKind.UNAVAILABLE: {
        *(sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_IOERR, sqlite3.SQLITE_PROTOCOL),
        *(sqlite3.SQLITE_FULL, sqlite3.SQLITE_NOMEM, sqlite3.SQLITE_READONLY),
    },
}


def classify_error(error: BaseException) -> ErrorKind:
    """Return the kind of `error`. One that no driver raised comes from converting a value."""
    if isinstance(error, db.DataError | db.IntegrityError) or not isinstance(error, db.Error):
        return ErrorKind.DATA
    cause = error.__cause__
    if error.args and isinstance(error.args[0], int) and error.args[0]:
        return _find_kind(_MYSQL_CODES, error.args[0])
    if sqlite_code := getattr(cause, "sqlite_errorcode", 0):
        return _find_kind(_SQLITE_CODES, sqlite_code & 0xFF)
    if sqlstate := getattr(cause, "sqlstate", None) or getattr(cause, "pgcode", None):
        kinds = (kind for kind, codes in _POSTGRESQL_CODES.items() if sqlstate.startswith(codes))
        return next(kinds, ErrorKind.OTHER)
    # Without a code, the error is the driver's own: it has no connection.
    is_disconnected = isinstance(error, db.OperationalError | db.InterfaceError)
    return ErrorKind.UNAVAILABLE if is_disconnected else ErrorKind.OTHER


def is_transient(error: BaseException) -> bool:
    """Return whether the same statement may succeed later, with no change to it or the schema."""
    return classify_error(error) in (ErrorKind.CONTENTION, ErrorKind.UNAVAILABLE)


def is_read_only(error: db.Error) -> bool:
    """Return whether `error` rejects a write because the server or the session is read-only."""
    cause = error.__cause__
    code = getattr(cause, "sqlite_errorname", None) or getattr(cause, "sqlstate", None)
    mysql_code = error.args[0] if error.args else None
    return code in ("25006", "SQLITE_READONLY") or mysql_code in _MYSQL_READ_ONLY_CODES


def _find_kind(codes_by_kind: dict[ErrorKind, set[int]], code: int) -> ErrorKind:
    return next((kind for kind, codes in codes_by_kind.items() if code in codes), ErrorKind.OTHER)
