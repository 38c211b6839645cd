import time

import psutil
from django.apps import AppConfig
from django.conf import settings

from benchmarks.heavy_project.telemetry import INITIALIZERS

STARTUP_CPU_SECONDS = 3
STARTUP_RSS_BYTES = 260 * 2**20


def build_records(count):
    """Return objects that the garbage collector tracks, as it does those of imported modules."""
    return [{"name": f"record-{n}", "values": [n, n / 2], "tags": {str(n)}} for n in range(count)]


class HeavyProjectConfig(AppConfig):
    name = "benchmarks.heavy_project"

    def ready(self):
        self.records = []
        while psutil.Process().memory_info().rss < STARTUP_RSS_BYTES:
            self.records += build_records(1000)
        # Not a sleep: imports use the CPU, so processes that start together delay each other.
        while time.process_time() < STARTUP_CPU_SECONDS:
            sum(range(10_000))
        for name in settings.TELEMETRY:
            INITIALIZERS[name]()
