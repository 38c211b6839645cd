"""The messages between a supervisor and an executor, and the channel that carries them."""

import pickle
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from django_ticker.context import Progress
from django_ticker.execution.context import ClaimKey
from django_ticker.jobs.events import Event
from django_ticker.jobs.outcomes import Report

_HEADER_BYTES = 8

# To an executor.


class Configure(NamedTuple):
    """The first message."""

    worker_fields: dict[str, Any]
    counters_name: str
    thread_count: int
    is_isolated: bool


class RunBatch(NamedTuple):
    slot: int
    is_async: bool
    start_by: float  # On the monotonic clock. No job may start later.
    clock_offset: float
    claim_rows: Sequence[tuple[Any, ...]]  # Plain tuples pickle fastest.


class Cancel(NamedTuple):
    keys: frozenset[ClaimKey]
    forced_keys: frozenset[ClaimKey]


class SendEvents(NamedTuple):
    events: Sequence[Event]


class ResolveFunction(NamedTuple):
    name: str


class Stop(NamedTuple):
    is_forced: bool


class RunSeeders(NamedTuple):
    pass


class FindBlockingJob(NamedTuple):
    pass


class Exit(NamedTuple):
    pass


# From an executor.


class Ready(NamedTuple):
    connected_signals: list[str]


class Reports(NamedTuple):
    """The next reports of a slot's batch, in order. After the last, no more of its jobs start."""

    slot: int
    reports: list[Report]
    is_last: bool


class JobStates(NamedTuple):
    """The progress of running jobs, and their logs so far in case the process dies."""

    states: list[tuple[ClaimKey, Progress | None, str]]


class RequestsDone(NamedTuple):
    """This many events were sent or functions resolved. With 0, it only shows progress."""

    request_count: int


class FunctionResolved(NamedTuple):
    spec_fields: dict[str, Any]
    connected_signals: list[str]


class SeedersDone(NamedTuple):
    pass


class BlockingJobFound(NamedTuple):
    function: str


class ReplacementRequest(NamedTuple):
    cause: str
    kills_subprocesses: bool = False


class Channel:
    """Unlike a `multiprocessing` pipe, it need not block, so a hung executor stalls nothing."""

    def __init__(self, connection: socket.socket) -> None:
        self.socket = connection
        self.is_closed = False
        self.unsent = bytearray()
        self._unread = bytearray()

    def send(self, message: object) -> None:
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self.unsent += len(data).to_bytes(_HEADER_BYTES)
        self.unsent += data
        self.flush()

    def flush(self) -> None:
        try:
            while self.unsent:
                del self.unsent[: self.socket.send(self.unsent)]
        except BlockingIOError:
            pass
        except OSError:
            self.unsent.clear()  # The other end is gone, which `receive` reports.

    def receive(self) -> list[object]:
        """Return the complete messages that have arrived. A blocking socket waits for data."""
        try:
            while data := self.socket.recv(1 << 16):
                self._unread += data
                if self.socket.getblocking():
                    break
            else:
                self.is_closed = True
        except BlockingIOError:
            pass
        except OSError:
            self.is_closed = True
        messages, unread = [], self._unread
        while unread and len(unread) >= (
            end := _HEADER_BYTES + int.from_bytes(unread[:_HEADER_BYTES])
        ):
            messages.append(pickle.loads(unread[_HEADER_BYTES:end]))
            del unread[:end]
        return messages
