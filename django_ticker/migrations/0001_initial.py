import uuid

import django.db.models.deletion
from django.db import migrations, models
from django.db.backends.base.schema import BaseDatabaseSchemaEditor

import django_ticker.clock
import django_ticker.models.fields
import django_ticker.models.indexes


def tune_vacuum(apps: object, schema_editor: BaseDatabaseSchemaEditor) -> None:
    """Claims slow down as dead rows pile up, however large the history beside them is."""
    if schema_editor.connection.vendor == "postgresql":
        schema_editor.execute(
            "ALTER TABLE django_ticker_job SET (autovacuum_vacuum_scale_factor = 0, "
            "autovacuum_vacuum_threshold = 20000, vacuum_index_cleanup = on)"
        )


class Migration(migrations.Migration):
    initial = True

    dependencies = []

    operations = [
        migrations.CreateModel(
            name="Job",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=uuid.uuid7, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "function",
                    django_ticker.models.fields.NameField(max_length=200, verbose_name="function"),
                ),
                (
                    "arguments",
                    django_ticker.models.fields.DataField(
                        blank=True, default=dict, verbose_name="arguments"
                    ),
                ),
                (
                    "description",
                    models.TextField(
                        blank=True, db_default="", default="", verbose_name="description"
                    ),
                ),
                (
                    "queue_name",
                    django_ticker.models.fields.NameField(
                        blank=True, max_length=200, null=True, verbose_name="queue"
                    ),
                ),
                (
                    "priority",
                    models.SmallIntegerField(blank=True, null=True, verbose_name="priority"),
                ),
                ("retries", models.IntegerField(blank=True, null=True, verbose_name="retries")),
                (
                    "retry_intervals",
                    django_ticker.models.fields.DataField(
                        blank=True, null=True, verbose_name="retry intervals"
                    ),
                ),
                (
                    "timeout",
                    django_ticker.models.fields.SecondsField(
                        blank=True, null=True, verbose_name="timeout"
                    ),
                ),
                (
                    "status",
                    models.CharField(
                        choices=[
                            ("waiting", "Waiting"),
                            ("scheduled", "Scheduled"),
                            ("ready", "Ready"),
                            ("running", "Running"),
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                            ("skipped", "Skipped"),
                        ],
                        db_default="scheduled",
                        default="scheduled",
                        editable=False,
                        max_length=10,
                        verbose_name="status",
                    ),
                ),
                (
                    "reason",
                    models.TextField(
                        db_default="", default="", editable=False, verbose_name="reason"
                    ),
                ),
                (
                    "run_after",
                    django_ticker.models.fields.InstantField(
                        blank=True, default=django_ticker.clock.model_now, verbose_name="run after"
                    ),
                ),
                (
                    "retry_count",
                    models.IntegerField(
                        db_default=0, default=0, editable=False, verbose_name="retries used"
                    ),
                ),
                (
                    "metadata",
                    django_ticker.models.fields.DataField(
                        blank=True, default=dict, verbose_name="metadata"
                    ),
                ),
                (
                    "return_value",
                    django_ticker.models.fields.DataField(
                        editable=False, null=True, verbose_name="return value"
                    ),
                ),
                (
                    "scheduled_for",
                    django_ticker.models.fields.InstantField(
                        editable=False, null=True, verbose_name="scheduled for"
                    ),
                ),
                (
                    "created_at",
                    django_ticker.models.fields.InstantField(
                        default=django_ticker.clock.model_now,
                        editable=False,
                        verbose_name="created",
                    ),
                ),
                (
                    "started_at",
                    django_ticker.models.fields.InstantField(
                        editable=False, null=True, verbose_name="started"
                    ),
                ),
                (
                    "finished_at",
                    django_ticker.models.fields.InstantField(
                        editable=False, null=True, verbose_name="finished"
                    ),
                ),
                ("worker_id", models.UUIDField(editable=False, null=True)),
                ("claims", models.IntegerField(db_default=0, default=0, editable=False)),
                ("interruptions", models.IntegerField(db_default=0, default=0, editable=False)),
                (
                    "key",
                    django_ticker.models.fields.NameField(
                        blank=True, max_length=200, null=True, verbose_name="key"
                    ),
                ),
                (
                    "key_hash",
                    django_ticker.models.fields.NameField(editable=False, max_length=32, null=True),
                ),
                (
                    "key_held_until",
                    django_ticker.models.fields.InstantField(editable=False, null=True),
                ),
                (
                    "limit_key",
                    django_ticker.models.fields.NameField(
                        db_default="", default="", editable=False, max_length=32
                    ),
                ),
                (
                    "run_condition",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("on_success", "When the parent succeeds"),
                            ("on_failure", "When the parent fails"),
                            ("on_cancelled", "When the parent is cancelled"),
                            ("on_failure_or_cancelled", "When the parent fails or is cancelled"),
                            ("on_any_completed", "When the parent ends, unless skipped"),
                            ("in_progress", "When the parent starts"),
                        ],
                        max_length=24,
                        null=True,
                        verbose_name="run condition",
                    ),
                ),
                ("root_id", models.UUIDField(editable=False, null=True)),
                (
                    "has_children",
                    models.BooleanField(db_default=False, default=False, editable=False),
                ),
                (
                    "kind",
                    models.CharField(
                        choices=[("group", "Group"), ("returned", "Returned work")],
                        db_default="",
                        default="",
                        editable=False,
                        max_length=8,
                    ),
                ),
                ("group_id", models.UUIDField(editable=False, null=True)),
                ("position", models.IntegerField(editable=False, null=True)),
                (
                    "origin",
                    models.CharField(
                        choices=[("slot", "Its schedule"), ("manual", "A request")],
                        db_default="",
                        default="",
                        editable=False,
                        max_length=6,
                    ),
                ),
                (
                    "is_exclusive",
                    models.BooleanField(db_default=False, default=False, editable=False),
                ),
                (
                    "parent",
                    models.ForeignKey(
                        blank=True,
                        db_index=False,
                        null=True,
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="children",
                        to="django_ticker.job",
                        verbose_name="parent",
                    ),
                ),
            ],
            options={
                "verbose_name": "job",
                "verbose_name_plural": "jobs",
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="CronTicker",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=uuid.uuid7, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "function",
                    django_ticker.models.fields.NameField(max_length=200, verbose_name="function"),
                ),
                (
                    "arguments",
                    django_ticker.models.fields.DataField(
                        blank=True, default=dict, verbose_name="arguments"
                    ),
                ),
                (
                    "description",
                    models.TextField(
                        blank=True, db_default="", default="", verbose_name="description"
                    ),
                ),
                (
                    "queue_name",
                    django_ticker.models.fields.NameField(
                        blank=True, max_length=200, null=True, verbose_name="queue"
                    ),
                ),
                (
                    "priority",
                    models.SmallIntegerField(blank=True, null=True, verbose_name="priority"),
                ),
                ("retries", models.IntegerField(blank=True, null=True, verbose_name="retries")),
                (
                    "retry_intervals",
                    django_ticker.models.fields.DataField(
                        blank=True, null=True, verbose_name="retry intervals"
                    ),
                ),
                (
                    "timeout",
                    django_ticker.models.fields.SecondsField(
                        blank=True, null=True, verbose_name="timeout"
                    ),
                ),
                (
                    "name",
                    django_ticker.models.fields.NameField(
                        blank=True, max_length=200, unique=True, verbose_name="name"
                    ),
                ),
                ("expression", models.CharField(max_length=1000, verbose_name="expression")),
                (
                    "time_zone",
                    models.CharField(
                        blank=True,
                        db_default="",
                        default="",
                        max_length=64,
                        verbose_name="time zone",
                    ),
                ),
                (
                    "is_enabled",
                    models.BooleanField(db_default=True, default=True, verbose_name="enabled"),
                ),
                (
                    "overlap",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("allow", "Run beside the earlier one"),
                            ("skip", "Skip the new one"),
                            ("wait", "Run once when the earlier one ends"),
                        ],
                        db_default="allow",
                        default="allow",
                        max_length=5,
                        verbose_name="overlap",
                    ),
                ),
                (
                    "catchup",
                    models.CharField(
                        blank=True,
                        choices=[
                            ("once", "Run the latest missed slot"),
                            ("skip", "Run no missed slot"),
                            ("all", "Run every missed slot"),
                        ],
                        max_length=4,
                        null=True,
                        verbose_name="catch-up",
                    ),
                ),
                (
                    "missed_after",
                    django_ticker.models.fields.SecondsField(
                        blank=True, null=True, verbose_name="missed after"
                    ),
                ),
                (
                    "on_clock_gap",
                    models.CharField(
                        blank=True,
                        choices=[("skip", "Skip it"), ("run", "Run it when the gap ends")],
                        db_default="skip",
                        default="skip",
                        max_length=4,
                        verbose_name="if the clock skips a slot",
                    ),
                ),
                (
                    "start_at",
                    django_ticker.models.fields.InstantField(
                        blank=True, null=True, verbose_name="start at"
                    ),
                ),
                (
                    "end_at",
                    django_ticker.models.fields.InstantField(
                        blank=True, null=True, verbose_name="end at"
                    ),
                ),
                (
                    "jitter",
                    django_ticker.models.fields.SecondsField(
                        blank=True, null=True, verbose_name="jitter"
                    ),
                ),
                (
                    "expect_success_within",
                    django_ticker.models.fields.SecondsField(
                        blank=True, null=True, verbose_name="expect success within"
                    ),
                ),
                (
                    "created_at",
                    django_ticker.models.fields.InstantField(
                        default=django_ticker.clock.model_now,
                        editable=False,
                        verbose_name="created",
                    ),
                ),
                (
                    "next_run_at",
                    django_ticker.models.fields.InstantField(
                        editable=False, null=True, verbose_name="next run"
                    ),
                ),
                (
                    "next_gap_at",
                    django_ticker.models.fields.InstantField(editable=False, null=True),
                ),
                (
                    "counts_from",
                    django_ticker.models.fields.InstantField(editable=False, null=True),
                ),
                (
                    "cursor_zone",
                    models.CharField(db_default="", default="", editable=False, max_length=64),
                ),
                (
                    "is_dormant",
                    models.BooleanField(db_default=False, default=False, editable=False),
                ),
                ("has_line", models.BooleanField(db_default=False, default=False, editable=False)),
                (
                    "error",
                    models.TextField(
                        db_default="", default="", editable=False, verbose_name="error"
                    ),
                ),
                (
                    "overdue_since",
                    django_ticker.models.fields.InstantField(editable=False, null=True),
                ),
                (
                    "pruned_until",
                    django_ticker.models.fields.InstantField(editable=False, null=True),
                ),
                (
                    "is_declared",
                    models.BooleanField(db_default=False, default=False, editable=False),
                ),
                ("declaration", django_ticker.models.fields.DataField(editable=False, null=True)),
                ("edited_fields", django_ticker.models.fields.DataField(editable=False, null=True)),
                (
                    "undeclared_since",
                    django_ticker.models.fields.InstantField(editable=False, null=True),
                ),
                (
                    "is_retired",
                    models.BooleanField(
                        db_default=False, default=False, editable=False, verbose_name="retired"
                    ),
                ),
            ],
            options={
                "verbose_name": "cron ticker",
                "verbose_name_plural": "cron tickers",
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Gate",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=uuid.uuid7, editable=False, primary_key=True, serialize=False
                    ),
                ),
                (
                    "scope",
                    models.CharField(
                        choices=[("queue", "Queue"), ("function", "Function")],
                        max_length=8,
                        verbose_name="kind",
                    ),
                ),
                (
                    "name",
                    django_ticker.models.fields.NameField(max_length=200, verbose_name="name"),
                ),
                ("is_paused", models.BooleanField(default=False, verbose_name="paused")),
                ("resumed_at", django_ticker.models.fields.InstantField(editable=False, null=True)),
            ],
            options={
                "verbose_name": "queue or function",
                "verbose_name_plural": "queues and functions",
                "default_permissions": ("view", "change"),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="RateToken",
            fields=[
                (
                    "id",
                    django_ticker.models.fields.NameField(
                        max_length=48, primary_key=True, serialize=False
                    ),
                ),
                ("function", django_ticker.models.fields.NameField(max_length=200)),
                ("limit_key", django_ticker.models.fields.NameField(max_length=32)),
                ("expires_at", django_ticker.models.fields.InstantField(db_index=True)),
            ],
            options={
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Worker",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=uuid.uuid7, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("hostname", models.CharField(max_length=255, verbose_name="host")),
                ("pid", models.BigIntegerField(verbose_name="process id")),
                (
                    "queues",
                    django_ticker.models.fields.DataField(default=list, verbose_name="queues"),
                ),
                ("threads", models.IntegerField(default=0, verbose_name="threads")),
                ("processes", models.IntegerField(default=0, verbose_name="processes")),
                ("functions", django_ticker.models.fields.DataField(default=list)),
                ("crons", django_ticker.models.fields.DataField(default=list)),
                (
                    "started_at",
                    django_ticker.models.fields.InstantField(
                        default=django_ticker.clock.model_now, verbose_name="started"
                    ),
                ),
                (
                    "heartbeat_at",
                    django_ticker.models.fields.InstantField(
                        default=django_ticker.clock.model_now, verbose_name="last heartbeat"
                    ),
                ),
                (
                    "lease_ends_at",
                    django_ticker.models.fields.InstantField(
                        default=django_ticker.clock.model_now, verbose_name="lease ends"
                    ),
                ),
            ],
            options={
                "verbose_name": "worker",
                "verbose_name_plural": "workers",
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="CancelRequest",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="django_ticker.job",
                    ),
                ),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="JobProgress",
            fields=[
                (
                    "job",
                    models.OneToOneField(
                        db_constraint=False,
                        on_delete=django.db.models.deletion.CASCADE,
                        primary_key=True,
                        related_name="+",
                        serialize=False,
                        to="django_ticker.job",
                    ),
                ),
                ("done", models.FloatField()),
                ("total", models.FloatField(null=True)),
                ("message", models.TextField()),
            ],
            options={
                "abstract": False,
                "default_permissions": (),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="Attempt",
            fields=[
                (
                    "id",
                    models.UUIDField(
                        default=uuid.uuid7, editable=False, primary_key=True, serialize=False
                    ),
                ),
                ("claim", models.IntegerField()),
                ("retry_count", models.IntegerField(verbose_name="retries used")),
                (
                    "result",
                    models.CharField(
                        choices=[
                            ("succeeded", "Succeeded"),
                            ("failed", "Failed"),
                            ("cancelled", "Cancelled"),
                            ("skipped", "Skipped"),
                            ("snoozed", "Snoozed"),
                            ("interrupted", "Interrupted"),
                            ("stopped", "Stopped at shutdown"),
                            ("unstarted", "Given back before it started"),
                        ],
                        max_length=11,
                        verbose_name="result",
                    ),
                ),
                ("error", models.TextField(blank=True, verbose_name="error")),
                ("exception_class", models.TextField(blank=True)),
                ("traceback", models.TextField(blank=True, verbose_name="traceback")),
                ("log", models.TextField(blank=True, verbose_name="log")),
                ("worker", models.TextField(blank=True, verbose_name="worker")),
                ("started_at", django_ticker.models.fields.InstantField(verbose_name="started")),
                ("finished_at", django_ticker.models.fields.InstantField(verbose_name="finished")),
                (
                    "job",
                    models.ForeignKey(
                        on_delete=django.db.models.deletion.CASCADE,
                        related_name="attempt_logs",
                        to="django_ticker.job",
                    ),
                ),
            ],
            options={
                "verbose_name": "attempt",
                "verbose_name_plural": "attempts",
                "ordering": ("claim",),
                "default_permissions": ("view",),
                "base_manager_name": "objects",
            },
        ),
        migrations.CreateModel(
            name="CronOccurrence",
            fields=[],
            options={
                "verbose_name": "occurrence",
                "verbose_name_plural": "occurrences",
                "proxy": True,
                "indexes": [],
                "constraints": [],
            },
            bases=("django_ticker.job",),
        ),
        migrations.CreateModel(
            name="TimeTicker",
            fields=[],
            options={
                "verbose_name": "time ticker",
                "verbose_name_plural": "time tickers",
                "proxy": True,
                "indexes": [],
                "constraints": [],
            },
            bases=("django_ticker.job",),
        ),
        migrations.AddField(
            model_name="job",
            name="cron_ticker",
            field=django_ticker.models.fields.CronField(
                db_constraint=False,
                db_index=False,
                editable=False,
                null=True,
                on_delete=django.db.models.deletion.DO_NOTHING,
                related_name="occurrences",
                to="django_ticker.cronticker",
                verbose_name="cron ticker",
            ),
        ),
        migrations.AddIndex(
            model_name="cronticker",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("is_dormant", False), ("is_enabled", True)),
                fields=["next_run_at"],
                name="ticker_cron_due",
            ),
        ),
        migrations.AddIndex(
            model_name="cronticker",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("next_gap_at__isnull", False)),
                fields=["next_gap_at"],
                name="ticker_cron_gap",
            ),
        ),
        migrations.AddIndex(
            model_name="cronticker",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("has_line", True)), fields=["id"], name="ticker_cron_line"
            ),
        ),
        migrations.AddIndex(
            model_name="cronticker",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("expect_success_within__isnull", False)),
                fields=["expect_success_within"],
                name="ticker_cron_watched",
            ),
        ),
        migrations.AddIndex(
            model_name="cronticker",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("is_declared", True)),
                fields=["id"],
                name="ticker_cron_declared",
            ),
        ),
        migrations.AddConstraint(
            model_name="gate",
            constraint=models.UniqueConstraint(fields=("scope", "name"), name="ticker_gate_name"),
        ),
        migrations.AddIndex(
            model_name="ratetoken",
            index=models.Index(
                fields=["function", "limit_key", "expires_at"], name="ticker_token_window"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("status", "ready")),
                fields=["function", "queue_name", "limit_key", "-priority", "run_after", "id"],
                name="ticker_job_ready",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("status", "scheduled")),
                fields=["run_after"],
                name="ticker_job_scheduled",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("status", "running")),
                fields=["worker_id"],
                name="ticker_job_running",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("status", "waiting")), fields=["id"], name="ticker_job_waiting"
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("finished_at__isnull", False)),
                fields=["status", "finished_at"],
                name="ticker_job_finished",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("parent__isnull", False)),
                fields=["parent"],
                name="ticker_job_parent",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("root_id__isnull", False)),
                fields=["root_id"],
                name="ticker_job_root",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("group_id__isnull", False)),
                fields=["group_id", "status"],
                name="ticker_job_group",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("cron_ticker__isnull", False)),
                fields=["cron_ticker", "status", "scheduled_for"],
                name="ticker_job_cron",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("origin__gt", "")),
                fields=["id", "status"],
                name="ticker_job_occurrence",
            ),
        ),
        migrations.AddIndex(
            model_name="job",
            index=django_ticker.models.indexes.PartialIndex(
                condition=models.Q(("key__isnull", False)), fields=["key"], name="ticker_job_key"
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=django_ticker.models.indexes.SparseUnique(
                condition=models.Q(("cron_ticker__isnull", False)),
                fields=("cron_ticker", "scheduled_for"),
                name="ticker_job_one_per_slot",
            ),
        ),
        migrations.AddConstraint(
            model_name="job",
            constraint=django_ticker.models.indexes.SparseUnique(
                condition=models.Q(("key_hash__isnull", False)),
                fields=("key_hash",),
                name="ticker_job_one_per_key",
            ),
        ),
        migrations.RunPython(tune_vacuum, migrations.RunPython.noop, hints={"model_name": "job"}),
    ]
