"""`python -m benchmarks [NAME ...]` prints Markdown tables. Run it on an idle machine."""

import statistics
from argparse import ArgumentParser, ArgumentTypeError

from benchmarks.comparison import COMPARISONS, run_comparison
from benchmarks.durations import compute_ideal_rate
from benchmarks.runner import measure
from tests.support.servers import SERVERS

# Feature name: the number of jobs to drain, chosen for a drain of 1 to 2 s on PostgreSQL.
FEATURES = {
    "plain": 60_000,
    "production": 5000,
    "production_four_workers": 5000,
    "production_network_latency": 3000,
    "production_mixed_durations": 1000,  # 18 s, so that the last 1 s jobs have little effect.
    "no_statistics": 60_000,
    "scheduled": 60_000,
    "many_partitions": 40_000,
    "large_arguments": 15_000,
    "four_workers": 60_000,
    "old_snapshot": 60_000,
    "network_latency": 50_000,
    "log_line": 25_000,
    "middleware": 25_000,
    "receiver": 25_000,
    "middleware_and_receivers": 25_000,
    "tasks": 25_000,
    "group": 20_000,
    "chains": 25_000,
    "retries": 8000,
    "keys": 40_000,
    "async": 60_000,
    "one_query": 5000,
    "async_one_query": 3000,
    "raw_sql": 5000,
    "atomic": 5000,
    "timeout": 15_000,
    "concurrency": 10_000,
    "rate": 10_000,
    "tenants": 10_000,
    "one_sequence": 1000,
}
# A sequence is limited to 1,000 steps, and the mixed durations already take 18 s.
_FIXED_SIZE = {"one_sequence", "production_mixed_durations"}
# Feature name: the databases that it applies to, if not all.
_DATABASES = {
    "no_statistics": {"postgresql"},
    "old_snapshot": {"postgresql"},
    "network_latency": {"postgresql", "mariadb"},
    "production_network_latency": {"postgresql", "mariadb"},
}
FEATURE_NAMES = [*FEATURES, "calls", "virtual_week"]
PARTITION_VARIANTS = ("unserved_queues", "unknown_functions", "paused_queues")
TELEMETRY_VARIANTS = ([], ["Sentry"], ["OpenTelemetry"], ["Sentry", "OpenTelemetry"])
# Name: (workload, a title for each result after the baseline).
SCALE = {
    "history": (
        ("measure_claim_with_history", 1_000_000),
        ["Claim 100 jobs (ms), with a million finished and a million future ones"],
    ),
    "blocked": (
        ("measure_drain_with_blocked_jobs", 100_000),
        [
            "Drain (/s), with 100,000 paused jobs",
            "Plus 100,000 rate-limited jobs",
            "Plus 10,000 rate-limited tenants",
        ],
    ),
    "many-crons": (
        ("measure_idle_with_crons", 100_000),
        ["Idle (% of a core, with the database): 10 crons, then 100,000"],
    ),
    "downtime": (
        ("measure_catchup",),
        ["Plan a per-second cron (ms): after a second, then a week"],
    ),
    "memory": (
        ("measure_worker_memory", 1_000_000),
        ["Worker (MiB): after 100,000 jobs, then a million"],
    ),
    "prune": (
        ("measure_prune_memory", 1_000_000),
        ["Pruning (MiB): after 100,000 jobs, then a million"],
    ),
}
SCALE_NAMES = [*SCALE, "partitions"]


def print_row(*cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(*headings):
    print()
    print_row(*headings)
    print_row(*["---"] * len(headings))


def report_comparisons(names, rounds):
    print_header("Workload", "Database", "django-ticker", "Best peer", "Ratio")
    for name in names:
        print_row(*run_comparison(COMPARISONS[name], rounds))


def report_idle():
    for target in ("django-ticker", "PgQueuer"):
        statements, mebibytes, cpu = measure(target, "postgresql", "measure_idle", 15)
        usage = f"{statements:.1f} statements/s, {mebibytes:.0f} MiB, {cpu:.1f}% of a core"
        print(f"\nIdle {target}: {usage}")


def report_features(database, names, multiplier):
    if drain_names := [name for name in FEATURES if name in names]:
        report_drains(database, drain_names, multiplier)
    if "calls" in names:
        print_header(f"Calls on {database}", "Rows/s")
        for name, rate in measure("features", database, "measure_calls", 5000 * multiplier).items():
            print_row(name, f"{rate:,.0f}")
    if "virtual_week" in names:
        seconds = measure("features", database, "measure_virtual_week")
        print(f"\nA virtual week of a five-minute cron on {database}: {seconds:.1f} s")


def report_drains(database, names, multiplier):
    print_header(f"Drain on {database}", "Jobs/s", "Of plain")
    rates = {}
    for name in names:
        title = name.replace("_", " ")
        if database not in _DATABASES.get(name, SERVERS):
            print_row(title, "not applicable", "")
            continue
        count = min(FEATURES[name] * (1 if name in _FIXED_SIZE else multiplier), 500_000)
        rate = rates[name] = measure("features", database, "drain_with", name, count)
        if name == "production_mixed_durations":
            share = f"{rate / compute_ideal_rate(count):.2f} of the ideal rate"
        else:
            share = f"{rate / rates['plain']:.3f}" if "plain" in rates else ""
        print_row(title, f"{rate:,.0f}", share)


def report_startup(database, rounds):
    print_header(
        f"A heavy project on {database}", "Start method", "First job (ms)", "8 running (MiB, PSS)"
    )
    for telemetry in TELEMETRY_VARIANTS:
        samples = [
            measure("startup", database, "measure_startup", telemetry) for _ in range(rounds)
        ]
        methods, *figures = zip(*samples, strict=True)
        medians = (f"{statistics.median(values):,.0f}" for values in figures)
        print_row(" and ".join(telemetry) or "Plain", "; ".join(sorted(set(methods))), *medians)


def report_scale(database, names):
    print_header(f"On {database}", "Without", "With", "Ratio")
    for name in names:
        if name == "partitions":
            print_partition_rows(database)
            continue
        workload, titles = SCALE[name]
        baseline, *results = measure("scale", database, *workload)
        for title, result in zip(titles, results, strict=True):
            print_scale_row(title, baseline, result)


def print_partition_rows(database):
    for variant in PARTITION_VARIANTS:
        rates, latencies = measure("scale", database, "measure_with_partitions", variant, 2000)
        load = f"with 2,000 {variant.replace('_', ' ')}"
        print_scale_row(f"Drain (/s), {load}", *rates)
        print_scale_row(f"Enqueue to start (ms), {load}", *latencies)


def print_scale_row(title, baseline, result):
    cells = (f"{value:,.{0 if value > 50 else 2}f}" for value in (baseline, result))
    print_row(title, *cells, f"{result / baseline:.2f}")


def report_pages(database):
    print_header(f"A million jobs and 10,000 crons on {database}", "ms")
    times = measure("pages", database, "time_pages", 1_000_000, 10_000)
    for url in sorted(times, key=times.get, reverse=True):
        print_row(url, f"{times[url]:.0f}")
    before, after = measure("pages", database, "measure_select_all", 100_000)
    print(f"\nSelect all over 100,000 jobs: {before:.0f} MiB before, {after:.0f} MiB at the peak")


def report_interfaces(database, multiplier):
    workloads = {"Rows/s": ("measure_writes", 1000 * multiplier), "ms": ("measure_startups",)}
    for unit, workload in workloads.items():
        print_header(f"On {database}", unit)
        for name, result in measure("interfaces", database, *workload).items():
            print_row(name, f"{result:,.0f}")


def parse_feature_names(value):
    names = value.split(",")
    if unknown := [name for name in names if name not in FEATURE_NAMES]:
        raise ArgumentTypeError(f"expected any of {', '.join(FEATURE_NAMES)}, got {unknown[0]!r}")
    return names


parser = ArgumentParser(description=__doc__)
default_names = [*COMPARISONS, "idle"]
parser.add_argument(
    "names",
    nargs="*",
    choices=[*default_names, *SCALE_NAMES, "features", "startup", "interfaces", "scale", "pages"],
    help="default: the comparisons with peers",
)
parser.add_argument(
    "--rounds",
    type=int,
    default=3,
    help="the comparisons and startup report the median of this many rounds",
)
parser.add_argument(
    "--database", choices=SERVERS, default="postgresql", help="ignored by the comparisons"
)
parser.add_argument(
    "--times", type=int, default=1, help="multiplies the sizes in features and interfaces"
)
parser.add_argument(
    "--only", type=parse_feature_names, metavar="A,B", help="the features to run (default: all)"
)
options = parser.parse_args()
if options.only and "features" not in options.names:
    parser.error("argument --only: requires the name features")
names = options.names or default_names

if comparison_names := [name for name in names if name in COMPARISONS]:
    report_comparisons(comparison_names, options.rounds)
if "idle" in names:
    report_idle()
if "features" in names:
    report_features(options.database, options.only or FEATURE_NAMES, options.times)
if "startup" in names:
    report_startup(options.database, options.rounds)
if "interfaces" in names:
    report_interfaces(options.database, options.times)
if scale_names := [name for name in SCALE_NAMES if {name, "scale"} & set(names)]:
    report_scale(options.database, scale_names)
if "pages" in names:
    report_pages(options.database)
