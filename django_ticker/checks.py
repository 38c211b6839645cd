"""System checks: errors in the settings, the declared functions and the declared crons."""

from collections.abc import Iterator
from typing import Any

from django.core import checks
from django.db import connections

from django_ticker.conf import conf
from django_ticker.db import VENDORS
from django_ticker.exceptions import TickerValidationError
from django_ticker.models.base import get_database_alias
from django_ticker.registry import find_middleware_problems, registry
from django_ticker.scheduling.declarations import build_declared_cron


@checks.register("django_ticker")
def check_ticker(**kwargs: Any) -> list[checks.CheckMessage]:
    if problems := list(_find_setting_problems()):
        return [checks.Error(problem, id="django_ticker.E001") for problem in problems]
    return [
        *(checks.Error(problem, id="django_ticker.E002") for problem in _find_function_problems()),
        *(checks.Error(problem, id="django_ticker.E003") for problem in _find_cron_problems()),
    ]


def _find_setting_problems() -> Iterator[str]:
    yield from (problems := list(conf.find_problems()))
    if (connection := connections[get_database_alias()]).vendor not in VENDORS:
        yield f"Route django_ticker to SQLite, PostgreSQL or MySQL, not {connection.display_name}."
    if not problems:
        yield from find_middleware_problems()


def _find_function_problems() -> Iterator[str]:
    yield from registry.problems
    for check in registry.deferred_checks:
        yield from check()
    for spec in registry.functions.values():
        yield from (f"{spec.name}: {problem}" for problem in spec.find_problems())


def _find_cron_problems() -> Iterator[str]:
    for spec in registry.crons.values():
        if "expression" not in spec.fields:
            yield f"{spec.name}: The cron has no expression. Add .repeat(...)."
            continue
        try:
            build_declared_cron(spec)
        except TickerValidationError as error:
            yield f"{spec.name}: {error}"
