"""The statements that store successes and release children, for each database."""

from importlib import import_module

from django_ticker.db import get_dialect
from django_ticker.db.completion.base import CompletionWriter


def get_completion_writer() -> CompletionWriter:
    """Return the writer of this thread's connection to the ticker's database."""
    dialect = get_dialect()
    if (writer := vars(dialect).get("completion_writer")) is None:
        module = import_module(f"{__name__}.{dialect.connection.vendor}")
        writer = vars(dialect)["completion_writer"] = module.WRITER_CLASS(dialect)
    return writer  # type: ignore[no-any-return]
