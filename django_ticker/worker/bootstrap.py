"""Loads the project in a spawned executor, or in a `multiprocessing` child of any executor.

It imports only the standard library at first, since the project's `manage.py` may have set-up to
do before Django is imported.
"""

import json
import os
import pickle
import runpy
import signal
import sys
from contextlib import suppress
from typing import Any

# JSON: how to load the project. An executor's children inherit it.
PROJECT_VARIABLE = "DJANGO_TICKER_PROJECT"
# Makes `runticker` an executor with these handles or, if it is empty, return at once.
EXECUTOR_VARIABLE = "DJANGO_TICKER_EXECUTOR"
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)


def ignore_stop_signals() -> None:
    """The supervisor decides when jobs stop. A job's subprocesses would inherit `SIG_IGN`."""
    for number in STOP_SIGNALS:
        signal.signal(number, lambda *args: None)


def load_project(handles: str, pickled_settings: bytes | None = None) -> None:
    """Run `runticker` as the coordinator's command line did."""
    project: dict[str, Any] = json.loads(os.environ[PROJECT_VARIABLE])
    os.environ[EXECUTOR_VARIABLE] = handles
    sys.argv[:] = project["argv"]
    if project["module"]:
        runpy.run_module(project["module"], run_name="__main__", alter_sys=True)
    elif project["script"]:
        runpy.run_path(project["script"], run_name="__main__")
    elif pickled_settings or "DJANGO_SETTINGS_MODULE" in os.environ:
        import django
        from django.conf import settings
        from django.core.management import call_command

        if pickled_settings:
            settings.configure(**pickle.loads(pickled_settings))
        django.setup()
        call_command("runticker")


if __name__ == "__main__":
    ignore_stop_signals()
    sys.path[:], *arguments = pickle.load(sys.stdin.buffer)
    load_project(*arguments)
    sys.exit("The project's script ended without running runticker.")
elif __name__ == "__mp_main__":
    with suppress(SystemExit):
        load_project("")
