"""The SQL of the hot paths, for each database. This package holds no policy."""

from importlib import import_module

from django.core.exceptions import ImproperlyConfigured
from django.db import connections
from django.db.backends.base.base import BaseDatabaseWrapper

from django_ticker.db.base import Dialect
from django_ticker.db.session import Session
from django_ticker.models.base import get_database_alias

VENDORS = ("mysql", "postgresql", "sqlite")


def get_dialect(connection: BaseDatabaseWrapper | None = None) -> Dialect:
    """Return the dialect of `connection`, by default this thread's to the ticker's database."""
    connection = connection or connections[get_database_alias()]
    dialect: Dialect | None = vars(connection).get("ticker_dialect")
    # A copied connection inherits the attribute.
    if dialect is None or dialect.connection is not connection:
        if connection.vendor not in VENDORS:
            raise ImproperlyConfigured(
                f"Database {connection.alias!r} uses {connection.display_name}, which is not "
                "supported. Route django_ticker to SQLite, PostgreSQL, MariaDB or MySQL."
            )
        module = import_module(f"{__name__}.{connection.vendor}")
        dialect = vars(connection)["ticker_dialect"] = module.DIALECT(connection)
    return dialect


def get_session(connection: BaseDatabaseWrapper) -> Session:
    """Return the session operations for any connection, even to an unsupported database."""
    return get_dialect(connection).session if connection.vendor in VENDORS else Session(connection)


def apply_database_defaults() -> None:
    """Adjust the project's settings for the ticker's database. It makes no query."""
    if connections[get_database_alias()].vendor in VENDORS:
        get_dialect().session.apply_defaults()
