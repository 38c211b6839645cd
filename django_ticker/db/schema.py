"""Checks that the database has the schema that this code needs."""

from django.apps import apps
from django.db.backends.base.base import BaseDatabaseWrapper
from django.db.migrations.executor import MigrationExecutor

_APP_LABEL = "django_ticker"


def get_unapplied_migrations(connection: BaseDatabaseWrapper) -> list[str]:
    """Return the names of this app's migrations that are not yet applied, in order."""
    executor = MigrationExecutor(connection)
    plan = executor.migration_plan(executor.loader.graph.leaf_nodes(_APP_LABEL))
    return [migration.name for migration, _ in plan]


def is_migrated(connection: BaseDatabaseWrapper) -> bool:
    # With `MIGRATION_MODULES`, a project can have no migration to apply and no table either.
    table_name = apps.get_model(_APP_LABEL, "Job")._meta.db_table
    has_tables = table_name in connection.introspection.table_names()
    return has_tables and not get_unapplied_migrations(connection)
