"""The queues through which a coordinator's threads send each other messages."""

import socket
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field, fields


class Mailbox:
    """A queue with one reader, who can wait on it together with sockets."""

    def __init__(self) -> None:
        self._messages: deque[object] = deque()
        self._reader, self._writer = socket.socketpair()
        self._reader.setblocking(False)
        self._writer.setblocking(False)
        self._is_signaled = False

    def fileno(self) -> int:
        return self._reader.fileno()

    def post_message(self, message: object) -> None:
        self._messages.append(message)
        if not self._is_signaled:
            self.wake_reader()

    def wake_reader(self) -> None:
        """Safe in a signal handler."""
        self._is_signaled = True
        with suppress(OSError):
            self._writer.send(b".")

    def take_messages(self) -> list[object]:
        with suppress(BlockingIOError):
            self._reader.recv(4096)
        self._is_signaled = False
        return [self._messages.popleft() for _ in range(len(self._messages))]

    def close(self) -> None:
        self._reader.close()
        self._writer.close()


@dataclass(frozen=True)
class Mailboxes:
    supervisor: Mailbox = field(default_factory=Mailbox)
    fetcher: Mailbox = field(default_factory=Mailbox)
    heartbeat: Mailbox = field(default_factory=Mailbox)
    maintenance: Mailbox = field(default_factory=Mailbox)

    def close(self) -> None:
        for each in fields(self):
            getattr(self, each.name).close()
