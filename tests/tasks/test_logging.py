"""Django's records of a task's start and end are built only if a handler would emit them."""

import logging
from logging.handlers import BufferingHandler

import pytest
from django.utils.log import RequireDebugTrue

from django_ticker.testing import run_due
from tests.project.app import tasks

pytestmark = pytest.mark.django_db


@pytest.mark.parametrize("task", [tasks.add_numbers, tasks.convert_to_upper], ids=["sync", "async"])
@pytest.mark.parametrize("logger_name", ["django.tasks", "django", ""])
@pytest.mark.parametrize(
    ("level", "filters", "debug", "is_emitted"),
    [
        (logging.INFO, [], False, True),
        (logging.ERROR, [], False, False),
        (logging.INFO, [RequireDebugTrue()], True, True),
        (logging.INFO, [RequireDebugTrue()], False, False),
    ],
)
def test_records_are_built_only_for_a_handler_that_emits_them(
    monkeypatch, settings, task, logger_name, level, filters, debug, is_emitted
):
    task.enqueue(1 if task is tasks.add_numbers else "a")
    settings.DEBUG = debug
    handler, built = BufferingHandler(100), []
    handler.level, handler.filters = level, filters
    for name in ("django.tasks", "django", ""):
        monkeypatch.setattr(logging.getLogger(name), "handlers", [handler] * (name == logger_name))

    def make_record(*args):
        built.append(logging.LogRecord(*args[:7]))
        return built[-1]

    monkeypatch.setattr(logging.getLogger("django.tasks"), "makeRecord", make_record)

    run_due()

    assert [record.args[-1] for record in built] == ["RUNNING", "SUCCESSFUL"] * is_emitted
    assert handler.buffer == built
