"""Serializers render responses and define the OpenAPI schema. `parsing.py` reads requests.

A class's name without `Serializer` is its OpenAPI component name. None is a `ModelSerializer`,
which would add the models' titles, enums and database-specific integer ranges to the schema.
"""

from datetime import datetime, timedelta
from functools import cached_property
from typing import Any

from rest_framework import fields
from rest_framework.serializers import ListSerializer, Serializer

from django_ticker import clock
from django_ticker.api.schema import annotate_field
from django_ticker.choices import Catchup, ClockGap, OnConflict, Overlap, RunCondition, Status
from django_ticker.jobs.progress import get_progress_by_job
from django_ticker.jobs.results import read_outcomes
from django_ticker.models import Attempt, Gate, Job
from django_ticker.monitoring.access import Access
from django_ticker.scheduling.declarations import find_differences

OPTIONAL: dict[str, Any] = {"required": False, "allow_null": True}
NULLABLE_OUTPUT: dict[str, Any] = {"read_only": True, "allow_null": True}


class UTCDateTimeField(fields.DateTimeField):
    def to_representation(self, value: datetime) -> str:
        return clock.to_utc(value).isoformat().replace("+00:00", "Z")


class SecondsField(fields.FloatField):
    def to_representation(self, value: timedelta) -> float:  # type: ignore[override]
        return value.total_seconds()


@annotate_field({"type": "object", "additionalProperties": {}})
class ObjectField(fields.JSONField):
    pass


class EnumField(fields.CharField):
    def __init__(self, choices: Any, **options: Any) -> None:
        super().__init__(**options)
        self.values = choices.values


class TickerSerializer(Serializer):  # type: ignore[type-arg]
    @cached_property
    def access(self) -> Access:
        return Access.from_user(self.context["request"].user)


class CallSerializer(TickerSerializer):
    function = fields.CharField(allow_blank=True)
    arguments = ObjectField(required=False)
    description = fields.CharField(required=False, allow_blank=True)
    queue_name = fields.CharField(**OPTIONAL)
    priority = fields.IntegerField(min_value=-100, max_value=100, **OPTIONAL)
    retries = fields.IntegerField(min_value=0, **OPTIONAL)
    retry_intervals = fields.ListField(child=fields.FloatField(min_value=0), **OPTIONAL)
    timeout = SecondsField(**OPTIONAL)


class TickerProgressSerializer(TickerSerializer):
    done = fields.FloatField()
    total = fields.FloatField(allow_null=True)
    message = fields.CharField(allow_blank=True)


class JobListSerializer(ListSerializer):  # type: ignore[type-arg]
    def to_representation(self, data: Any) -> list[Any]:
        self.context["progress"] = get_progress_by_job([job.pk for job in data if job.claims])  # type: ignore[index]
        self.context["outcomes"] = read_outcomes(data)  # type: ignore[index]
        return super().to_representation(data)


class TickerJobSerializer(CallSerializer):
    id = fields.UUIDField(read_only=True)
    status = EnumField(Status, read_only=True)
    outcome = fields.SerializerMethodField(
        help_text='The status, or that of the work that it returned: "running" until that ends.'
    )
    reason = fields.CharField(read_only=True)
    kind = fields.CharField(
        read_only=True, help_text='"group" or "returned" for a row that aggregates other jobs.'
    )
    run_after = UTCDateTimeField(**OPTIONAL)
    metadata = ObjectField(required=False)
    run_condition = EnumField(RunCondition, **OPTIONAL)
    retry_count = fields.IntegerField(read_only=True)
    key = fields.CharField(**NULLABLE_OUTPUT)
    parent = fields.UUIDField(source="parent_id", **NULLABLE_OUTPUT)  # type: ignore[assignment]
    root = fields.UUIDField(source="root_id", **NULLABLE_OUTPUT)  # type: ignore[assignment]
    group_id = fields.UUIDField(**NULLABLE_OUTPUT)
    cron_ticker = fields.UUIDField(source="cron_ticker_id", **NULLABLE_OUTPUT)
    scheduled_for = UTCDateTimeField(**NULLABLE_OUTPUT)
    return_value = fields.JSONField(**NULLABLE_OUTPUT)
    progress = fields.SerializerMethodField()
    created_at = UTCDateTimeField(read_only=True)
    started_at = UTCDateTimeField(**NULLABLE_OUTPUT)
    finished_at = UTCDateTimeField(**NULLABLE_OUTPUT)
    is_finished = fields.BooleanField(read_only=True)

    class Meta:
        list_serializer_class = JobListSerializer

    def to_representation(self, job: Job) -> dict[str, Any]:
        data = super().to_representation(job)
        # A response may hold a job that the request did not create: an occurrence, or the job
        # that holds a key. Redact it unless the user has the view permission.
        if (job.origin or job.key) and not self.access.allows_job(job):
            data.update(arguments={}, metadata={}, description="", reason="")
            data.update(return_value=None, progress=None)
        return data

    def get_outcome(self, job: Job) -> str:
        outcomes = self.context.get("outcomes") or read_outcomes([job])
        return outcomes[job.pk]

    @annotate_field(TickerProgressSerializer(allow_null=True))
    def get_progress(self, job: Job) -> dict[str, Any] | None:
        prefetched = self.context.get("progress")
        progress = job.progress if prefetched is None else prefetched.get(job.pk)
        return progress._asdict() if progress else None


class NewTickerJobSerializer(CallSerializer):
    function = fields.CharField(required=False, help_text="Required, except in a group.")
    run_after = UTCDateTimeField(**OPTIONAL)
    metadata = ObjectField(required=False)
    key = fields.CharField(**OPTIONAL)
    on_conflict = EnumField(OnConflict, required=False)
    unique_for = SecondsField(**OPTIONAL)
    run_condition = EnumField(RunCondition, **OPTIONAL)
    children = fields.ListField(
        child=ObjectField(), required=False, help_text="Each has this same schema."
    )
    group = fields.ListField(
        child=ObjectField(), required=False, help_text="Members, each with this same schema."
    )


class TickerScheduleSerializer(TickerSerializer):
    expression = fields.CharField(max_length=1000)
    time_zone = fields.CharField(required=False, allow_blank=True)
    on_clock_gap = EnumField(ClockGap, required=False)
    start_at = UTCDateTimeField(**OPTIONAL)
    end_at = UTCDateTimeField(**OPTIONAL)


class TickerCronSerializer(CallSerializer, TickerScheduleSerializer):
    id = fields.UUIDField(read_only=True)
    name = fields.CharField(required=False, allow_blank=True)
    is_enabled = fields.BooleanField(required=False)
    overlap = EnumField(Overlap, required=False)
    catchup = EnumField(Catchup, **OPTIONAL)
    missed_after = SecondsField(**OPTIONAL)
    jitter = SecondsField(**OPTIONAL)
    expect_success_within = SecondsField(**OPTIONAL)
    next_run_at = UTCDateTimeField(**NULLABLE_OUTPUT)
    error = fields.CharField(read_only=True)
    is_declared = fields.BooleanField(read_only=True)
    is_retired = fields.BooleanField(read_only=True)
    differences = fields.SerializerMethodField(
        help_text="By field: the code's value and the stored one."
    )
    created_at = UTCDateTimeField(read_only=True)

    def get_differences(self, cron: Any) -> dict[str, Any]:
        return find_differences(cron) if cron.is_declared else {}


class TickerRunSerializer(TickerSerializer):
    at = fields.DateTimeField()
    is_skipped = fields.BooleanField()
    clock_change = fields.CharField(allow_blank=True)


class TickerPreviewSerializer(TickerSerializer):
    description = fields.CharField()
    runs = TickerRunSerializer(many=True)


class TickerBackfillSerializer(TickerSerializer):
    start = UTCDateTimeField()
    end = UTCDateTimeField()
    force = fields.BooleanField(required=False)


class TickerIdsSerializer(TickerSerializer):
    ids = fields.ListField(child=fields.UUIDField())


class TickerKeySerializer(TickerSerializer):
    function = fields.CharField()
    key = fields.CharField()


class TickerCountSerializer(TickerSerializer):
    count = fields.IntegerField()


class TickerFindingSerializer(TickerSerializer):
    cause = fields.CharField()
    message = fields.CharField()


class TickerAttemptSerializer(TickerSerializer):
    id = fields.UUIDField()
    job = fields.UUIDField(source="job_id")
    retry_count = fields.IntegerField()
    result = fields.CharField()
    error = fields.CharField(allow_blank=True)
    traceback = fields.CharField(allow_blank=True)
    log = fields.CharField(allow_blank=True)
    worker = fields.SerializerMethodField(help_text="Empty without the permission to view workers.")
    started_at = UTCDateTimeField()
    finished_at = UTCDateTimeField()

    def get_worker(self, attempt: Attempt) -> str:
        return attempt.worker if self.access.workers else ""


class TickerWorkerSerializer(TickerSerializer):
    id = fields.UUIDField()
    hostname = fields.CharField()
    pid = fields.IntegerField()
    queues = fields.ListField(child=fields.CharField(allow_blank=True), help_text="Empty for all.")
    threads = fields.IntegerField()
    processes = fields.IntegerField()
    is_alive = fields.BooleanField()
    started_at = UTCDateTimeField()
    heartbeat_at = UTCDateTimeField()


class TickerGateSerializer(TickerSerializer):
    scope = EnumField(Gate.Scope)
    name = fields.CharField()


class TickerFunctionInfoSerializer(TickerSerializer):
    name = fields.CharField()
    description = fields.CharField(allow_blank=True)
    parameters = fields.ListField(child=ObjectField())
    schema = ObjectField(help_text="The JSON Schema of its arguments.")
    example = ObjectField()
    is_async = fields.BooleanField()
    queue_name = fields.CharField()
    priority = fields.IntegerField()
    retries = fields.IntegerField()
    timeout = fields.FloatField(allow_null=True)


class TickerBacklogSerializer(TickerSerializer):
    queue_name = fields.CharField(allow_blank=True)
    function = fields.CharField(allow_blank=True)
    jobs = fields.IntegerField()
    oldest = UTCDateTimeField()
    is_paused = fields.BooleanField()


class TickerBucketSerializer(TickerSerializer):
    start = UTCDateTimeField()
    succeeded = fields.IntegerField()
    failed = fields.IntegerField()


class TickerStatsSerializer(TickerSerializer):
    counts = fields.DictField(child=fields.IntegerField())
    workers = fields.IntegerField()
    backlog = TickerBacklogSerializer(many=True)
    last_hour = TickerBucketSerializer(many=True)


class TickerHealthSerializer(TickerSerializer):
    ok = fields.BooleanField()
    workers = fields.IntegerField()
    problems = fields.ListField(child=ObjectField())
