"""Detects that jobs have leaked file descriptors, before the limit fails later jobs."""

import math
import os
import sys
import time

if sys.platform != "win32":
    import resource

_CHECK_SECONDS = 0.002
# The share of the descriptors that were free at start-up.
_MAX_USED_SHARE = 0.75


class DescriptorMonitor:
    def __init__(self, open_descriptor: int) -> None:
        self._open_descriptor = open_descriptor
        self.check_at = math.inf if sys.platform == "win32" else 0.0
        self._initial_count = 0 if sys.platform == "win32" else self._get_lowest_free()

    def is_near_limit(self) -> bool:
        if sys.platform == "win32":
            return False
        self.check_at = time.monotonic() + _CHECK_SECONDS
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        try:
            used_count = self._get_lowest_free() - self._initial_count
        except OSError:
            return True
        return limit > 0 and used_count > _MAX_USED_SHARE * (limit - self._initial_count)

    def _get_lowest_free(self) -> int:
        """All below it are open, so this counts them without listing them."""
        os.close(descriptor := os.dup(self._open_descriptor))
        return descriptor
