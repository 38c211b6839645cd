"""Computes the fields of new jobs, and inserts them in the caller's transaction."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from datetime import datetime, timedelta
from functools import cache
from typing import Any
from uuid import uuid7

from django_ticker import clock, compat
from django_ticker.choices import UNCLAIMED, Kind, OnConflict, Origin, RunCondition, Status
from django_ticker.db import get_dialect
from django_ticker.db.transactions import transactional
from django_ticker.db.types import Row
from django_ticker.exceptions import TickerValidationError, attach_field_error
from django_ticker.jobs import uniqueness
from django_ticker.jobs.edits import find_changes, is_copy
from django_ticker.jobs.nodes import read_nodes
from django_ticker.jobs.resolver import resolve_dependents
from django_ticker.jobs.transitions import DEMOTE, choose_initial_status
from django_ticker.models import Job, TimeTicker
from django_ticker.models.base import copy_json_value
from django_ticker.models.internal_fields import reset_internal_fields, validate_internal_fields
from django_ticker.options import JOB_OPTIONS, read_option
from django_ticker.registry import FunctionSpec, compute_hash, get_middleware_hooks, registry
from django_ticker.validators import to_uuid

# Stored as given, unlike the queue and priority, which take the function's defaults.
_COPIED_OPTIONS = (
    *(name for name in JOB_OPTIONS if name not in ("queue_name", "priority")),
    *("description", "metadata"),
)


def build_shared_fields(
    function: str, spec: FunctionSpec | None, options: Mapping[str, Any], now: datetime
) -> Row:
    """Return the fields of any job with these `options`. `spec` is None for an unknown function."""
    run_after = options.get("run_after")
    due_at = now + run_after if isinstance(run_after, timedelta) else run_after or now
    queue = {"queue_name": options.get("queue_name"), "priority": options.get("priority")}
    if spec:
        queue = spec.get_queue_fields(**queue)
    fields: Row = {
        "function": function,
        **queue,
        "status": choose_initial_status(is_claimable=not run_after and None not in queue.values()),
        "run_after": (due_at := clock.to_model_datetime(due_at)),
        "scheduled_for": due_at,
        "created_at": clock.to_model_datetime(now),
        "metadata": {},
    }
    if options:
        uniqueness.validate_key_options(options)
        fields |= {name: options[name] for name in _COPIED_OPTIONS if name in options}
        key, unique_for = options.get("key"), options.get("unique_for")
        fields |= uniqueness.build_key_fields(function, key, unique_for, now)
    return fields


def build_call_fields(
    spec: FunctionSpec | None, arguments: dict[str, Any], positional_count: int | None = None
) -> Row:
    """Return the fields of one job, from its encoded arguments."""
    fields: Row = {"id": uuid7(), "arguments": arguments}
    if spec and spec.limit_by:
        fields["limit_key"] = spec.compute_limit_key(arguments)
    # Also if it is None, which must replace the count of a key's holder.
    if spec and spec.signature.is_wrapped:
        fields["positional_count"] = positional_count
    return fields


def build_group_row(description: str, now: datetime) -> Row:
    """Return the row of a group that has started. It runs no function."""
    return {
        "id": uuid7(),
        "kind": Kind.GROUP.value,
        "function": "",
        "arguments": {},
        "metadata": {},
        "description": description,
        "status": choose_initial_status(is_group=True),
    } | dict.fromkeys(("run_after", "created_at", "started_at"), clock.to_model_datetime(now))


def prepare_job(job: Job, *, require_function: bool = False) -> None:
    """Validate a new instance, and set the fields that derive from its function and parent."""
    original: Row = {}
    if is_copy(job):
        original, positional_count = job.loaded or {}, job.positional_count
        reset_internal_fields(job)  # A copy has not run, and is in no group or cron.
        job.positional_count = positional_count
    job.id = to_uuid(job.id or uuid7())
    with attach_field_error("parent"):
        job.parent_id = to_uuid(job.parent_id) if job.parent_id else None
    validate_internal_fields(job)
    _validate_initial_state(job)
    job.normalize(require_function=require_function)
    given = find_changes(job, job, ("queue_name", "priority")) if original else ()
    apply_function_defaults(job, original, given)
    job.root_id = None  # `attach_jobs` sets it, and makes a child wait for its parent.
    if job.cron_ticker_id:
        job.origin = job.origin or Origin.MANUAL
    elif job.parent_id is None:
        job.scheduled_for = job.scheduled_for or job.run_after
    if job.is_finished:
        job.finished_at = job.finished_at or job.created_at
    holds_key = job.status in UNCLAIMED or job.key_held_until
    job.key_hash = compute_hash(job.function, job.key) if job.key and holds_key else None
    if job.parent_id is None:
        _run_enqueue_hooks(job)
        return
    job.run_condition = job.run_condition or RunCondition.ON_SUCCESS
    uniqueness.reject_child_key(job.key)
    with suppress(Job.DoesNotExist):  # The parent may be in the same batch.
        job.metadata = job.metadata or dict(job.parent.metadata)  # type: ignore[union-attr]


def _validate_initial_state(job: Job) -> None:
    can_be_released = job.parent_id or job.cron_ticker_id
    if job.status == Status.RUNNING or (job.status == Status.WAITING and not can_be_released):
        raise TickerValidationError({"status": f"A new job can't be {job.status}. Omit status."})
    for name in ("kind", "group_id", "active_cron_id"):
        if value := getattr(job, name):
            message = f"{name} must be empty on a new job, got {value}. Use group() to add a group."
            raise TickerValidationError({name: message})
    if job.parent_id and job.cron_ticker_id and not job.is_finished:
        message = f"An occurrence cannot have a parent, got {job.parent_id}. Omit parent."
        raise TickerValidationError({"parent": message})


def apply_function_defaults(job: Job, before: Row, given: Collection[str]) -> None:
    """Set the fields that derive from `job.function`. Those in `given` were set by the user."""
    if job.function != before.get("function", job.function):
        job.positional_count = None
        if previous := registry.functions.get(before["function"]):
            for name, default in previous.get_queue_fields(None, None).items():
                if name not in given and getattr(job, name) == default:
                    setattr(job, name, None)
    if spec := job.spec:
        vars(job).update(spec.get_queue_fields(job.queue_name, job.priority))
        job.limit_key = spec.compute_limit_key(job.arguments)
    job.status = DEMOTE.get_next_status(job.status)


def enqueue_calls(
    spec: FunctionSpec,
    options: Mapping[str, Any],
    calls: Sequence[dict[str, Any]],
    positional_count: int | None = None,
) -> list[TimeTicker]:
    """Atomically insert one job for each set of encoded arguments in `calls`."""
    shared = build_shared_fields(spec.name, spec, options, clock.now())
    rows = [build_call_fields(spec, arguments, positional_count) for arguments in calls]
    if "key" in shared or get_middleware_hooks("on_enqueue"):
        on_conflict = options.get("on_conflict", OnConflict.KEEP)
        return enqueue_rows([([shared | row], on_conflict) for row in rows])
    dialect = get_dialect()
    dialect.insert(Job, shared, rows, wake=True)
    return _build_instances(shared, rows, dialect.connection.alias)


def enqueue_rows(chains: Sequence[tuple[list[Row], OnConflict]]) -> list[TimeTicker]:
    """Insert chains, parents first. Return each root, or else the job that holds its key."""
    dialect = get_dialect()
    roots = _build_instances({}, [rows[0] for rows, _ in chains], dialect.connection.alias)
    for root, (rows, _) in zip(roots, chains, strict=True):
        _run_enqueue_hooks(root)
        if root.metadata:
            rows[0]["metadata"] = root.metadata
            for row in rows[1:]:
                row["metadata"] = root.metadata | row["metadata"]
    if len(chains) == 1 and len(rows) == 1 and not root.kind:
        if not root.key:
            dialect.insert(Job, {}, rows, wake=True)
            return roots
        if dialect.try_insert_row(Job, rows[0]):
            return roots
    for index, holder in _insert_chains(chains).items():
        roots[index] = holder
    for root in roots:
        if root.kind:
            root.refresh_from_db()  # An empty group has already ended.
    return roots


@transactional
def _insert_chains(chains: Sequence[tuple[list[Row], OnConflict]]) -> dict[int, TimeTicker]:
    """Return, by chain index, the holder of each key that was already held."""
    keyed = {index: rows[0] for index, (rows, _) in enumerate(chains) if rows[0].get("key_hash")}
    policies = [policy for index, (_, policy) in enumerate(chains) if index in keyed]
    holders = uniqueness.insert_or_find_holders(fill_defaults(list(keyed.values())), policies)
    holder_of = dict(zip(keyed, holders, strict=True))
    to_insert: list[Row] = []
    for index, (rows, _) in enumerate(chains):
        if not holder_of.get(index):
            to_insert += rows[1:] if index in holder_of else rows
    insert_rows(to_insert, clock.now())
    return {index: holder for index, holder in holder_of.items() if holder}


def insert_rows(rows: Sequence[Row], now: datetime) -> None:
    """Insert `rows`, which list parents first, and end the groups that are empty."""
    dialect = get_dialect()
    dialect.insert(Job, {}, fill_defaults(rows))
    dialect.session.wake_workers()
    nonempty_ids = {row.get("group_id") for row in rows if not row.get("kind")}
    empty = [row["id"] for row in rows if row.get("started_at") and row["id"] not in nonempty_ids]
    resolve_dependents(read_nodes(pk__in=empty), now)


def fill_defaults(rows: Sequence[Row]) -> list[Row]:
    """Add default values so that all `rows` have the same keys."""
    defaults = _get_defaults()
    template = {name: defaults[name] for names in set(map(tuple, rows)) for name in names}
    return [template | row for row in rows]


def _run_enqueue_hooks(job: Job) -> None:
    """Call the middleware's `on_enqueue` hooks, which may change `job.metadata`."""
    for on_enqueue in get_middleware_hooks("on_enqueue"):
        on_enqueue(job)
    job.metadata = read_option("metadata", job.metadata) if job.metadata else {}


def _build_instances(shared: Row, rows: Sequence[Row], alias: str) -> list[TimeTicker]:
    """Build models without `Model.__init__`, which would take longer than the insert."""
    common = _get_defaults() | shared
    loaded = Job.take_snapshot(common)
    jobs = []
    for row in rows:
        values = common | row
        values["metadata"] = dict(values["metadata"])
        if shared:  # `row` is a plain call, whose only mutable value is `arguments`.
            values["loaded"] = {**loaded, **row, "arguments": copy_json_value(row["arguments"])}
        else:
            values["loaded"] = loaded | Job.take_snapshot(row)
        jobs.append(compat.build_stored_instance(TimeTicker, values, alias))
    return jobs


@cache
def _get_defaults() -> Row:
    return {field.attname: field.get_default() for field in Job._meta.concrete_fields}
