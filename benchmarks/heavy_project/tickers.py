import gc
import time
from pathlib import Path

from benchmarks import counter
from django_ticker import ticker_function


@ticker_function("record-start", timeout=300)
def record_start(n: int):
    counter.record_start(n)


@ticker_function("wait-for-file", timeout=300)
def wait_for_file(n: int, path: str):
    # A long-lived process runs a full collection eventually, which can copy its shared pages.
    gc.collect()
    counter.record_start(n)
    while not Path(path).exists():
        time.sleep(0.1)
