"""Sends an executor's messages to its supervisor, from any thread."""

import threading
import time
from collections import deque
from contextlib import suppress
from queue import Empty, SimpleQueue

from django_ticker.execution.context import JobContext
from django_ticker.jobs.outcomes import Report
from django_ticker.worker import protocol
from django_ticker.worker.executor.threads import start_thread

# How long a report may wait for the later ones of its batch.
_REPORT_DELAY_SECONDS = 0.005
_STATE_INTERVAL_SECONDS = 0.2


class Outbox:
    def __init__(self, channel: protocol.Channel) -> None:
        self._channel, self._lock = channel, threading.Lock()
        self._reports: dict[int, deque[Report]] = {}  # By slot.
        self._changed_jobs: set[JobContext] = set()
        self._wakeups: SimpleQueue[None] = SimpleQueue()
        self._is_awake = False
        start_thread("outbox", self._send_periodically)

    def open_slot(self, slot: int) -> deque[Report]:
        """Return the queue for the slot's reports. After appending, call `schedule_send`."""
        with self._lock:
            return self._reports.setdefault(slot, deque())

    def schedule_send(self) -> None:
        if not self._is_awake:
            self._is_awake = True
            self._wakeups.put(None)

    def add_changed_job(self, context: JobContext) -> None:
        self._changed_jobs.add(context)
        self.schedule_send()

    def discard_changed_job(self, context: JobContext) -> None:
        """Its report has its log, so only progress is still to be sent."""
        if not context.latest_progress:
            self._changed_jobs.discard(context)

    def send_message(self, message: object) -> None:
        with self._lock:
            self._channel.send(message)

    def send_reports(self, slot: int, *, is_last: bool) -> None:
        with self._lock:
            self._send_reports(slot, is_last)
            if is_last:
                del self._reports[slot]

    def _send_reports(self, slot: int, is_last: bool) -> None:
        queue = self._reports[slot]
        reports = [queue.popleft() for _ in range(len(queue))]
        if self._changed_jobs:  # A job's last progress goes ahead of its report.
            self._send_job_states({report[0] for report in reports})
        self._channel.send(protocol.Reports(slot, reports, is_last))

    def _send_job_states(self, job_ids: set[str] | None = None) -> None:
        changed = self._changed_jobs.copy()
        contexts = [each for each in changed if job_ids is None or each.claim.job_id in job_ids]
        self._changed_jobs.difference_update(contexts)
        if states := [
            (each.claim.key, each.latest_progress, each.log.get_text() if each.log else "")
            for each in contexts
        ]:
            self._channel.send(protocol.JobStates(states))

    def _send_periodically(self) -> None:
        states_due_at = 0.0
        while True:
            timeout = max(0, states_due_at - time.monotonic()) if self._changed_jobs else None
            with suppress(Empty):
                self._wakeups.get(timeout=timeout)
            time.sleep(_REPORT_DELAY_SECONDS)
            self._is_awake = False
            with self._lock:
                for slot, queue in self._reports.items():
                    if queue:
                        self._send_reports(slot, is_last=False)
                if self._changed_jobs and time.monotonic() >= states_due_at:
                    states_due_at = time.monotonic() + _STATE_INTERVAL_SECONDS
                    self._send_job_states()
