"""django-ticker against its peers."""

import statistics
from typing import NamedTuple

from benchmarks.runner import measure


class Comparison(NamedTuple):
    title: str
    database: str
    workload: tuple
    peers: tuple[str, ...]
    unit: str
    # A slow peer gets fewer jobs, which favors it.
    peer_workload: tuple | None = None
    # The target in `runner.TARGETS` that runs `workload` on django-ticker.
    target: str = "django-ticker"


PGQ, DJANGO = ("PgQueuer",), ("django-ox", "django-tasks-db")
COMPARISONS = {
    "production": Comparison(
        "Drain production jobs",
        "postgresql",
        ("drain_with", "production", 5000),
        ("Celery",),
        "/s",
        ("measure_drain", "production", 5000),
        target="features",
    ),
    "timeout": Comparison(
        "Drain jobs with a timeout",
        "postgresql",
        ("drain_with", "timeout", 15_000),
        ("Celery",),
        "/s",
        ("measure_drain", "timeout", 5000),
        target="features",
    ),
    "keys": Comparison(
        "Drain jobs with distinct keys",
        "postgresql",
        ("drain_with", "keys", 40_000),
        PGQ,
        "/s",
        ("measure_drain", "keys", 40_000),
        target="features",
    ),
    "sequence": Comparison(
        "Steps of one sequence",
        "postgresql",
        ("drain_with", "one_sequence", 1000),
        ("DBOS",),
        "/s",
        ("measure_sequence", 1000),
        target="features",
    ),
    "drain": Comparison(
        "Drain sync jobs", "postgresql", ("measure_drain", "sync", 100_000), PGQ, "/s"
    ),
    "async": Comparison(
        "Drain async jobs", "postgresql", ("measure_drain", "async", 100_000), PGQ, "/s"
    ),
    "sqlite": Comparison(
        "Drain sync jobs",
        "sqlite",
        ("measure_drain", "sync", 100_000),
        ("Huey",),
        "/s",
        ("measure_drain", "sync", 10_000),
    ),
    "orm": Comparison(
        "Drain jobs that read and write a row",
        "postgresql",
        ("measure_drain", "orm", 10_000),
        DJANGO,
        "/s",
        ("measure_drain", "orm", 500),
    ),
    "enqueue": Comparison(
        "`enqueue`, each committed", "postgresql", ("measure_enqueue_rate", 1, 10_000), PGQ, "/s"
    ),
    "many": Comparison(
        "`enqueue_many` of 1,000", "postgresql", ("measure_enqueue_rate", 1000, 100), PGQ, "/s"
    ),
    "latency": Comparison(
        "Enqueue to start", "postgresql", ("measure_lateness", 0, 40, 0.1), PGQ, " ms"
    ),
    "latency-sqlite": Comparison(
        "Enqueue to start", "sqlite", ("measure_lateness", 0, 40, 0.1), ("Huey",), " ms"
    ),
    "lateness": Comparison(
        "Lateness of a job due in 2 s", "postgresql", ("measure_lateness", 2, 25, 0.15), PGQ, " ms"
    ),
    "crons": Comparison(
        "1,000 crons at once", "postgresql", ("measure_cron_burst", 1000), ("APScheduler",), " ms"
    ),
}


def format_result(value, unit):
    return f"{value:,.{0 if value >= 100 else 1}f}{unit}"


def run_comparison(comparison, rounds):
    """Return the cells of one table row."""
    peer_workload = comparison.peer_workload or comparison.workload
    workloads = {comparison.target: comparison.workload}
    workloads |= dict.fromkeys(comparison.peers, peer_workload)
    samples = {target: [] for target in workloads}
    for _ in range(rounds):
        for target, workload in workloads.items():
            samples[target].append(measure(target, comparison.database, *workload))
    medians = {target: statistics.median(values) for target, values in samples.items()}
    is_rate = comparison.unit == "/s"
    best_peer = (max if is_rate else min)(comparison.peers, key=medians.get)
    ticker_result, peer_result = medians[comparison.target], medians[best_peer]
    ratio = ticker_result / peer_result if is_rate else peer_result / ticker_result
    return (
        comparison.title,
        comparison.database,
        format_result(ticker_result, comparison.unit),
        f"{best_peer} {format_result(peer_result, comparison.unit)}",
        f"{ratio:.2f}x",
    )
