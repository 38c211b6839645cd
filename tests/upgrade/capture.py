"""Captures what a release stores, into the directory that is named after its version.

    git worktree add ../release c9bf87d
    TEST_DB=sqlite python -m tests.upgrade.capture 0.1.0 ../release

Repeat it with `TEST_DB=postgresql` and `TEST_DB=mariadb`. A release's data is captured once.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import django
from django.conf import settings
from django.db import connection

from tests.support.servers import SERVERS
from tests.upgrade import tables

DATABASE = os.environ.get("TEST_DB", "sqlite")
PROJECT_SETTINGS = {
    "INSTALLED_APPS": ["django.contrib.contenttypes", "django.contrib.auth", "django_ticker"],
    "ROOT_URLCONF": None,
    "MIDDLEWARE": [],
    "TICKER": {"LEASE": 5, "KEEP_FINISHED": None, "KEEP_FAILED": None},
}


def format_tables():
    """JSON with one row on each line."""
    entries = []
    for table, columns in tables.get_columns().items():
        rows = ",\n".join(json.dumps(row) for row in tables.read_rows(table, columns))
        entries.append(f'"{table}": {{"columns": {json.dumps(columns)}, "rows": [\n{rows}\n]}}')
    return "{\n" + ",\n".join(entries) + "\n}\n"


def capture(output_directory, release_directory, directory, database):
    for name in ("tickers.py", "populate.py"):
        shutil.copy(output_directory / name, directory)
    environment = os.environ | {
        "DJANGO_SETTINGS_MODULE": "tests.project.settings",
        "TEST_SETTINGS": json.dumps(PROJECT_SETTINGS | {"DATABASES": {"default": database}}),
        "TEST_CAPTURE": "1",
        "PYTHONPATH": os.pathsep.join([str(release_directory), directory]),
        "PYTHONDONTWRITEBYTECODE": "1",
    }

    def run_command(*arguments):
        command = [sys.executable, "-m", "django", *arguments]
        return subprocess.check_output(command, env=environment, cwd=directory, text=True)

    source = run_command(
        "shell", "-v0", "-c", "import django_ticker; print(django_ticker.__file__)"
    )
    assert Path(source.strip()).is_relative_to(release_directory), source
    schema = tables.parse_statements(run_command("sqlmigrate", "django_ticker", "0001"))
    run_command("migrate")
    run_command("shell", "-c", "import populate; populate.populate('.')")
    files = {
        "schema.sql": "\n".join(schema),
        "enqueue.sql": Path(directory, "enqueue.sql").read_text(),
        "rows.json": format_tables(),
    }
    (output_directory / DATABASE).mkdir(exist_ok=True)
    for name, text in files.items():
        (output_directory / DATABASE / name).write_text(text.strip() + "\n")
    if DATABASE == "sqlite":  # A dump has the same format on every database.
        dump = run_command("dumpdata", "--format=jsonl", "--natural-foreign", "--natural-primary")
        (output_directory / "dump.jsonl").write_text(dump)


if __name__ == "__main__":
    version, release = sys.argv[1:]
    with SERVERS[DATABASE]() as server, tempfile.TemporaryDirectory() as temporary:
        settings.configure(DATABASES={"default": server.settings})
        django.setup()
        capture(
            Path(__file__).parent / version, Path(release).resolve(), temporary, server.settings
        )
        connection.close()
