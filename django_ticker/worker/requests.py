"""Has executors run the project's code other than jobs: receivers, seeders and lazy imports."""

import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from django_ticker import signals
from django_ticker.jobs.events import Event, is_signal_connected
from django_ticker.options import FUNCTION_OPTIONS
from django_ticker.registry import FunctionSpec, compute_hash, registry
from django_ticker.worker import protocol
from django_ticker.worker.executor_process import ExecutorProcess
from django_ticker.worker.logs import log_repeated_error
from django_ticker.worker.pool import ExecutorPool

# Slow receivers pause claims at this backlog. Past the second limit, events are dropped.
PAUSE_AT_EVENTS, MAX_QUEUED_EVENTS = 5000, 100_000


@dataclass(frozen=True, kw_only=True)
class RemoteSpec(FunctionSpec):
    """The options of a function that only executors have imported."""

    default_limit_key: str
    source_file: str | None

    def compute_limit_key(self, arguments: Mapping[str, object]) -> str:
        is_given = self.limit_by is not None and self.limit_by in arguments
        return compute_hash(arguments[self.limit_by]) if is_given else self.default_limit_key  # type: ignore[index]


def register_remote_function(spec_fields: dict[str, Any]) -> None:
    def call_sync(*args: object, **kwargs: object) -> None: ...
    async def call_async(*args: object, **kwargs: object) -> None: ...

    spec = RemoteSpec(
        name=spec_fields["name"],
        function=call_async if spec_fields["is_async"] else call_sync,
        **{
            name: spec_fields[name]
            for name in (*FUNCTION_OPTIONS, "default_limit_key", "source_file")
        },
    )
    # A new dictionary, since other threads may be iterating over the old one.
    registry.functions = registry.functions | {spec.name: spec}


def connect_remote_receivers(signal_names: Sequence[str]) -> None:
    """Have events emitted for the receivers that only executors have connected."""
    for name in signal_names:
        if not is_signal_connected(name):
            getattr(signals, name).connect(lambda **details: None, weak=False)


class RequestQueue:
    def __init__(self, pool: ExecutorPool) -> None:
        self._pool = pool
        self.needs_seeding = False
        self.function_names: list[str] = []
        self._events: list[Event] = []

    @property
    def has_unsent(self) -> bool:
        return bool(self.needs_seeding or self.function_names or self._events)

    @property
    def backlog(self) -> int:
        return len(self._events) + sum(each.request_count for each in self._pool.executors)

    def add_events(self, events: Sequence[Event]) -> None:
        """The event of a failure goes to the executor that has the exception."""
        if self.backlog >= MAX_QUEUED_EVENTS:
            log_repeated_error(f"Signals are dropped: {MAX_QUEUED_EVENTS:,} wait for receivers.")
            return
        origins = {pk: each for each in self._pool.executors for pk in each.failed_job_ids}
        if not origins:
            self._events += events
            return
        by_origin = defaultdict(list)
        for event in events:
            by_origin[origins.get(event.subject_hex)].append(event)
        for origin, own_events in by_origin.items():
            if origin:
                _send_request(origin, protocol.SendEvents(own_events), len(own_events))
            else:
                self._events += own_events

    def send_requests(self) -> None:
        if self.has_unsent and (executor := self._pool.get_shared_executor()):
            if self.needs_seeding:
                executor.is_seeding = True
                executor.channel.send(protocol.RunSeeders())
            for name in self.function_names:
                _send_request(executor, protocol.ResolveFunction(name), 1)
            if self._events:
                _send_request(executor, protocol.SendEvents(self._events), len(self._events))
            self.clear()

    def clear(self) -> None:
        self.needs_seeding, self.function_names, self._events = False, [], []


def _send_request(executor: ExecutorProcess, message: object, count: int) -> None:
    if not executor.request_count:
        executor.request_progress_at = time.monotonic()
    executor.request_count += count
    executor.channel.send(message)
