"""An append-only file that jobs write from any process, independently of the database."""

import json
import os
import time
from pathlib import Path
from types import SimpleNamespace


def get_directory():
    return Path(os.environ["TEST_DIRECTORY"])


def write_event(event, **details):
    entry = {"event": event, "time": time.time(), "pid": os.getpid(), "worker": os.getppid()}
    file = os.open(get_directory() / "events.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    try:
        os.write(file, json.dumps(entry | details, default=str).encode() + b"\n")
    finally:
        os.close(file)


def read_events(*events):
    path = get_directory() / "events.jsonl"
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    entries = (SimpleNamespace(**json.loads(line)) for line in lines)
    return [entry for entry in entries if not events or entry.event in events]


def get_labels(event):
    return [entry.label for entry in read_events(event)]


def open_gate(name="gate"):
    (get_directory() / name).touch()


def is_open(name="gate"):
    return (get_directory() / name).exists()


def get_peak_overlap(entries):
    """Return the maximum number of jobs that were between "start" and "end" concurrently."""
    running = peak = 0
    for entry in sorted(entries, key=lambda entry: entry.time):
        running += 1 if entry.event == "start" else -1
        peak = max(peak, running)
    return peak
