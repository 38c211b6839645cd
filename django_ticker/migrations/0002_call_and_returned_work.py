from django.db import migrations, models


class Migration(migrations.Migration):
    dependencies = [("django_ticker", "0001_initial")]

    # Both columns default to null, so no table is rewritten and a 0.1.0 worker's inserts succeed.
    operations = [
        migrations.AddField(
            model_name="job",
            name="positional_count",
            field=models.SmallIntegerField(editable=False, null=True),
        ),
        migrations.AddField(
            model_name="job",
            name="active_cron_id",
            field=models.UUIDField(editable=False, null=True),
        ),
        # Only a label changes, so this runs no SQL.
        migrations.AlterField(
            model_name="attempt",
            name="result",
            field=models.CharField(
                choices=[
                    ("succeeded", "Succeeded"),
                    ("failed", "Failed"),
                    ("cancelled", "Cancelled"),
                    ("skipped", "Skipped"),
                    ("snoozed", "Snoozed"),
                    ("interrupted", "Interrupted"),
                    ("stopped", "Stopped at shutdown"),
                    ("unstarted", "Released before it started"),
                ],
                max_length=11,
                verbose_name="result",
            ),
        ),
    ]
