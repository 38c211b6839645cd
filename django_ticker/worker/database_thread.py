"""The loop of a thread that has a mailbox and a database connection of its own."""

import math
import threading
import time
from collections.abc import Callable, Sequence
from selectors import EVENT_READ

from django import db

from django_ticker.backoff import Backoff
from django_ticker.db.session import Selector
from django_ticker.jobs.events import Event, redirect_events
from django_ticker.worker.connection import WorkerConnection
from django_ticker.worker.mailbox import Mailbox, Mailboxes
from django_ticker.worker.messages import EventsCommitted, ThreadEnded


class DatabaseThread:
    """Subclasses own their state: other threads only post messages, and call `stop`."""

    name: str

    def __init__(self, mailboxes: Mailboxes, connection: WorkerConnection) -> None:
        self.mailboxes, self.connection = mailboxes, connection
        self.mailbox: Mailbox = getattr(mailboxes, self.name)
        self._is_stopped = False
        self._thread = threading.Thread(target=self._run, name=f"ticker-{self.name}", daemon=True)

    def handle_message(self, message: object) -> None:
        raise NotImplementedError

    def get_due_time(self) -> float:
        """Return when `run_step` is next due, on the monotonic clock."""
        raise NotImplementedError

    def run_step(self) -> None:
        """Do the database work that is due. After a database error it is called again."""
        raise NotImplementedError

    def handle_database_error(self) -> None:
        pass

    def is_done(self) -> bool:
        return False

    def finish(self) -> None:
        """Called last, in the thread."""

    def get_wakeup_source(self) -> tuple[int | None, float]:
        """Return a socket that signals a wakeup, and how often to check for one regardless."""
        return None, math.inf

    def consume_wakeup(self) -> bool:
        return False

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._is_stopped = True
        self.mailbox.wake_reader()

    def join(self, deadline: float) -> None:
        self._thread.join(max(0, deadline - time.monotonic()))

    def post_events(self, events: Sequence[Event]) -> None:
        self.mailboxes.supervisor.post_message(EventsCommitted(events))

    def _run(self) -> None:
        failure = None
        try:
            self.connection.install()
            with redirect_events(self.post_events):
                while not (self._is_stopped or self.is_done()):
                    self._run_iteration()
                self.finish()
        except BaseException as error:
            failure = error
        self.connection.close()
        self.mailboxes.supervisor.post_message(ThreadEnded(self.name, failure))

    def _run_iteration(self) -> None:
        try:
            self._wait_until(self._get_start_time())
        except db.Error as error:
            self.connection.record_error(error)
            self.handle_database_error()
        for message in self.mailbox.take_messages():
            self.handle_message(message)
        is_due = time.monotonic() >= self._get_start_time() and not self._is_stopped
        if is_due and not self.connection.run_queries(self.run_step):
            self.handle_database_error()

    def _get_start_time(self) -> float:
        return max(self.get_due_time(), self.connection.retry_at)

    def _wait_until(self, deadline: float) -> None:
        """A message or a wakeup ends the wait early."""
        wakeup_socket, check_seconds = self.get_wakeup_source()
        selector = Selector()
        selector.register(self.mailbox, EVENT_READ, data=True)
        if wakeup_socket is not None:
            selector.register(wakeup_socket, EVENT_READ)
        # The wakeup comes first, since it may have arrived with the result of a statement.
        while not self.consume_wakeup() and (remaining := deadline - time.monotonic()) > 0:
            if any(key.data for key, _ in selector.select(min(remaining, check_seconds, 60))):
                return


class DueWork:
    """Work that a poll shows as due. Rows that stay due, being locked, are tried less and less."""

    def __init__(self, process: Callable[[], int]) -> None:
        self._process = process
        self._marker: object = None
        self._backoff = Backoff(0.005, 1)
        self.due_at = math.inf

    @property
    def is_settled(self) -> bool:
        """Whether nothing is due, or it has stayed due for too long to be in progress elsewhere."""
        return not self._marker or self._backoff.delay > 0.5

    def set_marker(self, marker: object) -> None:
        """`marker` is falsy if nothing is due, and changes when something new is."""
        if marker != self._marker:
            self._marker, self.due_at = marker, 0 if marker else math.inf
            self._backoff.reset()

    def run_if_due(self) -> bool:
        """Return whether any row changed."""
        if time.monotonic() < self.due_at:
            return False
        if self._process():
            self._backoff.reset()
            return True
        self.due_at = time.monotonic() + self._backoff.record_failure()
        return False
