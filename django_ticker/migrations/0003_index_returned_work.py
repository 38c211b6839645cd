from typing import Any

from django.db import migrations, models

from django_ticker.migrations._operations import AddIndexConcurrently
from django_ticker.models.indexes import PartialIndex


def link_unfinished_returned_work(apps: Any, schema_editor: Any) -> None:
    jobs = apps.get_model("django_ticker", "Job")._base_manager.using(
        schema_editor.connection.alias
    )
    unfinished = jobs.filter(status="waiting", kind="returned", parent__cron_ticker__isnull=False)
    for job_id, cron_id in list(unfinished.values_list("pk", "parent__cron_ticker_id")):
        jobs.filter(pk=job_id).update(active_cron_id=cron_id)


class Migration(migrations.Migration):
    atomic = False

    dependencies = [("django_ticker", "0002_call_and_returned_work")]

    operations = [
        migrations.RunPython(
            link_unfinished_returned_work, migrations.RunPython.noop, hints={"model_name": "job"}
        ),
        AddIndexConcurrently(
            model_name="job",
            index=PartialIndex(
                fields=["active_cron_id"],
                condition=models.Q(active_cron_id__isnull=False),
                name="ticker_job_active_cron",
            ),
        ),
    ]
