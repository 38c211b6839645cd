"""Offsets this process's clock by `TEST_SKEW` seconds."""

import os
import time

_real_time = time.time
time.time = lambda: _real_time() + float(os.environ["TEST_SKEW"])
