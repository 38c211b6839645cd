"""Has Linux kill an executor, with its jobs' subprocesses, when it or its coordinator dies."""

import io
import os
import signal
import sys
from contextlib import suppress

if sys.platform == "linux":
    import fcntl


class ParentDeathPipe:
    """A pipe that carries nothing. When one end closes, the other signals the executor's group.

    No code has to run for that, so it holds after SIGKILL and while a job holds the GIL.
    """

    def __init__(self) -> None:
        read_end, write_end = os.pipe()
        # As files, they are closed even if the executor fails to start.
        self.child_end, self._parent_end = io.FileIO(read_end), io.FileIO(write_end, "w")

    def arm(self, process_group: int) -> None:
        """Call it once the executor has `child_end`."""
        if sys.platform == "linux":
            for end in (self.child_end, self._parent_end):
                with suppress(ProcessLookupError):
                    fcntl.fcntl(end, fcntl.F_SETOWN, -process_group)
                fcntl.fcntl(end, fcntl.F_SETSIG, signal.SIGKILL)
                fcntl.fcntl(end, fcntl.F_SETFL, os.O_ASYNC)
        self.child_end.close()

    def allow_exit(self) -> None:
        """Let the executor exit without killing its jobs' background processes."""
        if sys.platform == "linux":
            fcntl.fcntl(self._parent_end, fcntl.F_SETFL, 0)

    def close(self) -> None:
        self._parent_end.close()
