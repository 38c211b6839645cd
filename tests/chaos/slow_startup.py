"""Delays Django's set-up by `TEST_STARTUP_SECONDS`, in a worker and in each spawned executor."""

import os
import time

time.sleep(float(os.environ.get("TEST_STARTUP_SECONDS", 0)))
