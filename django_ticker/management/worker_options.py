"""Parses the command-line options of `runticker`."""

import math
from typing import Any

import psutil

from django_ticker.exceptions import TickerValidationError, attach_field_error
from django_ticker.options import read_option
from django_ticker.validators import (
    allow_empty,
    build_integer_parser,
    build_value_error,
    to_duration,
)
from django_ticker.worker.launcher import StartMethod
from django_ticker.worker.options import WorkerOptions

_MIB = 2**20


def parse_worker_options(options: dict[str, Any]) -> WorkerOptions:
    numbers = {}
    for name, maximum in (("threads", 1000), ("processes", 256), ("async_jobs", 100_000)):
        with attach_field_error(f"--{name.replace('_', '-')}"):
            numbers[name] = build_integer_parser(1, maximum)(options[name])
    with attach_field_error("--reserved-threads"):
        reserved = allow_empty(build_integer_parser(0, 1000))(options["reserved_threads"])
    with attach_field_error("--max-memory"):
        max_memory = allow_empty(_parse_max_memory)(options["max_memory"])
    with attach_field_error("--shutdown-grace"):
        grace = allow_empty(to_duration)(options["shutdown_grace"])
    with attach_field_error("--queue-limit"):
        queue_limits = _parse_queue_limits(options["queue_limit"])
    queues = _parse_queues(options["queues"], "--queues")
    excluded_queues = _parse_queues(options["exclude_queues"], "--exclude-queues")
    if queues and excluded_queues:
        raise TickerValidationError("--queues and --exclude-queues can't be combined. Omit one.")
    return WorkerOptions(
        queues=queues,
        excluded_queues=excluded_queues,
        queue_limits=queue_limits,
        reserved_threads=numbers["threads"] // 4 if reserved is None else reserved,
        once=options["once"],
        shutdown_grace=None if grace is None else grace.total_seconds(),
        max_memory=max_memory,
        **numbers,
    )


def parse_start_method(value: str) -> StartMethod:
    if (name := value.strip().lower()) in StartMethod:
        return StartMethod(name)
    with attach_field_error("--start-method"):
        raise build_value_error("auto, fork or spawn", value)


def _parse_max_memory(value: object) -> int:
    megabytes = build_integer_parser(1, 10_000_000)(value)
    if megabytes <= (used := math.ceil(psutil.Process().memory_info().rss / _MIB)):
        raise build_value_error(
            f"more than the {used} MiB that the project uses at start-up", megabytes
        )
    return megabytes * _MIB


def _split_items(value: str | list[str] | None) -> list[str]:
    values = [value] if isinstance(value, str) else value or []
    return [item for each in values for item in each.split(",") if item.strip()]


def _parse_queues(value: str | list[str] | None, option: str) -> tuple[str, ...]:
    queues = tuple(dict.fromkeys(read_option("queue_name", name) for name in _split_items(value)))
    if value is not None and not queues:
        raise TickerValidationError(f"{option} names no queue. Omit it to serve all queues.")
    return queues


def _parse_queue_limits(value: str | list[str] | None) -> dict[str, int]:
    limits: dict[str, int] = {}
    for item in _split_items(value) or ([""] if value is not None else []):
        name, _, number = item.rpartition("=")
        try:
            queue, limit = read_option("queue_name", name), build_integer_parser(1, 100_000)(number)
        except TickerValidationError:
            queue, limit = "", 0
        if not queue:
            raise build_value_error("a queue and a positive integer, such as reports=2", item)
        if limits.setdefault(queue, limit) != limit:
            message = f"Queue {queue} has two limits, {limits[queue]} and {limit}. Omit one."
            raise TickerValidationError(message)
    return limits
