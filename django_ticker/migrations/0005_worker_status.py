from django.db import migrations, models

import django_ticker.models.fields


class Migration(migrations.Migration):
    dependencies = [("django_ticker", "0004_reorder_occurrence_index")]

    # Each column has a default in the database, so a 0.1.0 worker's inserts succeed.
    operations = [
        migrations.AddField(
            model_name="worker",
            name="excluded_queues",
            field=django_ticker.models.fields.DataField(null=True, verbose_name="excluded queues"),
        ),
        migrations.AddField(
            model_name="worker",
            name="version",
            field=models.CharField(
                db_default="0.1.0", default="", max_length=40, verbose_name="version"
            ),
        ),
        migrations.AddField(
            model_name="worker",
            name="error",
            field=models.TextField(db_default="", default="", verbose_name="error"),
        ),
    ]
