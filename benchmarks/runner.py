"""Runs one workload of one target, in its own process and on its own database server."""

import json
import os
import subprocess
import sys
import venv
from functools import cache
from pathlib import Path

from tests.support.servers import SERVERS

ROOT = Path(__file__).parents[1]
PEERS_VENV = Path(os.environ.get("BENCH_PEERS", ROOT / ".tox" / "peers"))
REQUIREMENTS = ROOT / "benchmarks/peers/requirements.txt"

# Target name: (module, Django app or "").
TARGETS = {
    "django-ticker": ("ticker", "django_ticker"),
    "features": ("features", "django_ticker"),
    "scale": ("scale", "django_ticker"),
    "startup": ("startup", "django_ticker"),
    "interfaces": ("interfaces", "django_ticker"),
    "pages": ("pages", "django_ticker"),
    "PgQueuer": ("peers.pgq", ""),
    "Celery": ("peers.celery_redis", ""),
    "DBOS": ("peers.dbos_steps", ""),
    "Huey": ("peers.huey_sqlite", ""),
    "APScheduler": ("peers.aps", ""),
    "django-ox": ("peers.django_apps", "django_ox"),
    "django-tasks-db": ("peers.django_apps", "django_tasks_db"),
}


@cache
def get_peers_python():
    python = PEERS_VENV / "bin" / "python"
    installed = PEERS_VENV / REQUIREMENTS.name
    if not installed.exists() or installed.read_text() != REQUIREMENTS.read_text():
        venv.create(PEERS_VENV, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-qUr", REQUIREMENTS], check=True)
        REQUIREMENTS.copy(installed)
    return python


def measure(target, database, *workload):
    module, app = TARGETS[target]
    python = sys.executable if app == "django_ticker" else get_peers_python()
    with SERVERS[database]() as server:
        env = os.environ | {
            "DJANGO_SETTINGS_MODULE": "benchmarks.project.settings",
            "BENCH_APP": app,
            "BENCH_DATABASE": json.dumps(server.settings),
            "BENCH_DIRECTORY": str(server.directory),
        }
        if workload[0] == "measure_idle":
            env["PGOPTIONS"] = "-c log_statement=all"
        command = [python, "-m", f"benchmarks.{module}", json.dumps(workload)]
        result = subprocess.run(command, cwd=ROOT, env=env, stdout=subprocess.PIPE, check=True)
    return json.loads(result.stdout.splitlines()[-1])
