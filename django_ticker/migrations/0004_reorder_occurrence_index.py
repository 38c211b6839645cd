"""On MySQL, stop the occurrence index from serving lookups by id.

There it covers every row, and led with `id`, so the optimizer sometimes chose it over the primary
key. InnoDB then locked an index entry before its row, and deadlocked with the row's holder.
Without `status`, a claim or a completion no longer updates it either.
"""

from django.db import migrations

from django_ticker.migrations._operations import RunSQLOnMySQL

# One statement, since MySQL cannot roll back half of a migration.
REBUILD_INDEX = (
    "ALTER TABLE django_ticker_job DROP INDEX ticker_job_occurrence, "
    "ADD INDEX ticker_job_occurrence ({})"
)


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("django_ticker", "0003_index_returned_work")]

    operations = [
        RunSQLOnMySQL(
            REBUILD_INDEX.format("origin"),
            REBUILD_INDEX.format("id, status"),
            hints={"model_name": "job"},
        )
    ]
