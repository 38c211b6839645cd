"""Resource usage of process trees."""

from contextlib import suppress
from pathlib import Path

import psutil


def get_process_tree(pid):
    root = psutil.Process(pid)
    return [root, *root.children(recursive=True)]


def get_cpu_seconds(processes):
    total = 0
    for process in processes:
        with suppress(OSError):  # cpu_times() has a resolution of only 10 ms.
            total += sum(
                int(task.read_text().split()[0])
                for task in Path(f"/proc/{process.pid}/task").glob("*/schedstat")
            )
    return total / 1e9


def get_pss_mebibytes(processes):
    """Return the proportional set size, which counts a page that `processes` share only once."""
    total = 0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += process.memory_full_info().pss
    return total / 2**20
