"""Shared memory in which an executor records the progress of each of its slots.

The supervisor can read it when the executor is hung or dead, and so tell the jobs that had
started from those that had not. Times are on the monotonic clock.
"""

from contextlib import suppress
from multiprocessing.shared_memory import SharedMemory

_CELL_BYTES = 8


class SharedCounters:
    def __init__(self, *, slot_count: int = 0, name: str | None = None) -> None:
        size = _CELL_BYTES * (1 + 3 * slot_count)
        self._memory = SharedMemory(name, create=not name, size=0 if name else size, track=False)
        assert self._memory.buf is not None
        self.name = self._memory.name
        self._cells = cells = self._memory.buf.cast("d")
        # When the event loop last ran. It has one item.
        self.loop_time = cells[:1]
        # By slot: how many jobs of its batch have started.
        self.started = cells[1::3]
        # By slot: the value of `started` when a function with a timeout was last called.
        self.called = cells[2::3]
        # By slot: when its latest job times out, or 0.
        self.deadlines = cells[3::3]

    def reset_slot(self, slot: int) -> None:
        self.started[slot] = self.called[slot] = self.deadlines[slot] = 0

    def unlink(self) -> None:
        """Call it once both sides have it open, so that it can't outlive them."""
        with suppress(FileNotFoundError):
            self._memory.unlink()

    def close(self) -> None:
        for view in (self.loop_time, self.started, self.called, self.deadlines, self._cells):
            view.release()
        self._memory.close()
        self.unlink()
