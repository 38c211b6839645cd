import os
import subprocess
import sys
from argparse import ArgumentParser

import django
from django.conf import settings

from tests.support.servers import SERVERS

parser = ArgumentParser(description="Runs mixed jobs under random faults, then audits the results.")
parser.add_argument("--database", choices=SERVERS, help="default: all, one after another")
parser.add_argument("--jobs", type=int, default=100_000)
parser.add_argument("--faults", type=int, default=200)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument(
    "--start-methods",
    nargs="*",
    default=["auto", "spawn"],
    help="the workers alternate between these; with none, they get no --start-method",
)
parser.add_argument(
    "--exclude-faults", nargs="+", default=[], metavar="NAME", help="such as step_clock"
)
options = parser.parse_args()

if options.database is None:
    for database in SERVERS:
        if code := subprocess.call(
            [*sys.orig_argv, "--database", database], executable=sys.executable
        ):
            sys.exit(code)
    sys.exit()

with SERVERS[options.database]() as server:
    os.environ.update(
        DJANGO_SETTINGS_MODULE="tests.project.settings", TEST_DIRECTORY=str(server.directory)
    )
    settings.DATABASES = {"default": server.settings}
    django.setup()
    from tests.chaos.run import ChaosRun

    chaos_run = ChaosRun(server, options.seed, options.start_methods, options.exclude_faults)
    summary, violations = chaos_run.run(options.jobs, options.faults)
print(
    f"{options.database}: {summary}", *violations[:20], f"Violations: {len(violations)}", sep="\n"
)
sys.exit(bool(violations))
