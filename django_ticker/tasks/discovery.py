"""Imports each installed app's `tasks` module at start-up."""

import sys
from importlib import import_module
from typing import Any

from django.apps import apps
from django.core import checks
from django.utils.module_loading import module_has_submodule

from django_ticker.registry import registry
from django_ticker.text import to_single_line

_import_errors: dict[str, str] = {}


def import_task_modules() -> None:
    """A failed import is only a warning: the module may be for a queue that isn't installed."""
    for app in apps.get_app_configs():
        if module_has_submodule(app.module, "tasks"):
            module_name, known_functions = f"{app.name}.tasks", set(registry.functions)
            try:
                import_module(module_name)
            except Exception as error:
                _import_errors[module_name] = to_single_line(f"{type(error).__name__}: {error}")
                _unregister_functions(registry.functions.keys() - known_functions)


def _unregister_functions(function_names: set[str]) -> None:
    """Functions of a module whose import failed would run with some of their globals missing."""
    for name in function_names:
        if registry.functions[name].function.__module__ not in sys.modules:
            del registry.functions[name]
            for cron in list(registry.crons.values()):
                if cron.fields.get("function") == name:
                    del registry.crons[cron.name]


@checks.register("django_ticker")
def check_task_modules(**kwargs: Any) -> list[checks.CheckMessage]:
    return [
        checks.Warning(
            f"Importing {module_name} raised {error}",
            hint="Its tasks and crons are not registered. Fix the import or, if the module is for "
            "another task queue, add 'django_ticker.W001' to SILENCED_SYSTEM_CHECKS.",
            id="django_ticker.W001",
        )
        for module_name, error in _import_errors.items()
        if module_name not in sys.modules
    ]
