"""A job's log and errors contain no more than the project's own logging would."""

import logging
import traceback
from copy import copy
from dataclasses import dataclass
from io import StringIO
from logging.handlers import MemoryHandler, QueueHandler, QueueListener
from queue import Queue
from typing import Annotated, NamedTuple, NewType, TypedDict

import pydantic
import pytest
from django.core.management import call_command
from pydantic import Secret, SecretBytes, SecretStr

from django_ticker import TickerValidationError, ticker_function
from django_ticker.models import Job
from django_ticker.testing import run_due, virtual_time
from tests.project import calls
from tests.project.formatters import RedactingFormatter
from tests.support.jobs import drain_jobs

pytestmark = pytest.mark.django_db

TOKEN = "hunter2"


@pytest.fixture
def logger(monkeypatch):
    logger = logging.getLogger("shop")
    monkeypatch.setattr(logger, "propagate", False)
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "filters", [])
    logger.setLevel(logging.INFO)
    yield logger
    logger.setLevel(logging.NOTSET)


def build_handler(formatter=None, record_filter=None, level=logging.NOTSET):
    handler = logging.StreamHandler(StringIO())
    handler.setFormatter(formatter)
    handler.setLevel(level)
    if record_filter:
        handler.addFilter(record_filter)
    return handler


def redact_in_place(record):
    record.args = ("[redacted]",)
    return True


def redact_copy(record):
    redact_in_place(record := copy(record))
    return record


def drop_record(record):
    return False


class RedactingHandler(logging.StreamHandler):
    def handle(self, record):
        return super().handle(redact_copy(record))


def get_stored_log():
    calls.log_token.enqueue()
    (job,) = run_due()
    return "".join(attempt.log for attempt in job.attempt_logs.all())


REDACTING_HANDLERS = {
    "formatter": lambda: [build_handler(RedactingFormatter())],
    "copying filter": lambda: [build_handler(record_filter=redact_copy)],
    "mutating filter": lambda: [build_handler(record_filter=redact_in_place)],
    "handle()": lambda: [RedactingHandler(StringIO())],
    "after a higher level": lambda: [
        build_handler(logging.Formatter(), level=logging.ERROR),
        build_handler(RedactingFormatter()),
    ],
    "after a dropping filter": lambda: [
        build_handler(logging.Formatter(), drop_record),
        build_handler(RedactingFormatter()),
    ],
    "after handlers without a format": lambda: [
        logging.NullHandler(),
        build_handler(),
        build_handler(RedactingFormatter()),
    ],
    "buffered": lambda: [MemoryHandler(10, target=build_handler(record_filter=redact_copy))],
}


@pytest.mark.parametrize("build_handlers", REDACTING_HANDLERS.values(), ids=REDACTING_HANDLERS)
def test_log_is_redacted_as_by_the_handler(logger, build_handlers):
    logger.handlers = build_handlers()

    log = get_stored_log()

    assert log.count("The token is [redacted]") == 1
    assert TOKEN not in log


def test_logger_filter_applies(logger):
    logger.addFilter(redact_copy)
    logger.handlers = [build_handler()]

    assert get_stored_log().endswith("INFO shop: The token is [redacted]\n")


@pytest.mark.parametrize(
    "handlers",
    [
        [build_handler(record_filter=drop_record)],
        [build_handler(level=logging.WARNING)],
        [logging.NullHandler()],
        [],
    ],
    ids=["filter", "level", "silenced", "not propagated"],
)
def test_record_that_no_handler_accepts_is_not_stored(logger, handlers):
    logger.handlers = handlers

    assert get_stored_log() == ""


def test_stateful_filter_runs_once(logger):
    records = []
    logger.handlers = [build_handler(record_filter=lambda record: not records.append(record))]

    assert TOKEN in get_stored_log()
    assert len(records) == 1


@pytest.mark.parametrize("is_linked", [True, False])
def test_queue_listeners_handlers_apply(logger, is_linked):
    logger.handlers = [handler := QueueHandler(Queue())]

    with QueueListener(handler.queue, build_handler(RedactingFormatter())) as listener:
        handler.listener = listener if is_linked else None
        assert get_stored_log() == "The token is [redacted]\n"


def test_record_for_an_unknown_queue_listener_is_not_stored(logger):
    logger.handlers = [QueueHandler(Queue())]

    log = get_stored_log()

    assert "listener attribute" in log
    assert TOKEN not in log


def test_worker_stores_the_redacted_record_once_and_printed_output(workers):
    job = calls.log_token.enqueue()
    configuration = {
        "version": 1,
        "disable_existing_loggers": False,
        "formatters": {"redact": {"()": "tests.project.formatters.RedactingFormatter"}},
        "handlers": {"console": {"class": "logging.StreamHandler", "formatter": "redact"}},
        "root": {"handlers": ["console"], "level": "INFO"},
    }

    worker = workers.run_once(TICKER={"MODULES": ["tests.project.calls"]}, LOGGING=configuration)

    assert job.attempt_logs.get().log == "The token is [redacted]\nA printed line.\n"
    assert "The token is [redacted]" in worker.output


def test_worker_without_handlers_stores_info(workers):
    job = calls.log_token.enqueue()

    worker = workers.run_once(TICKER={"MODULES": ["tests.project.calls"]})

    assert f"INFO shop: The token is {TOKEN}\n" in job.attempt_logs.get().log
    assert TOKEN not in worker.output


def run_in_virtual_time():
    with virtual_time() as clock:
        calls.log_token.enqueue()
        clock.advance(1)


def run_failing_job():
    ticker_function("failing")(lambda: logging.getLogger("shop").warning("Hi") or 1 / 0).enqueue()
    with pytest.raises(ZeroDivisionError):
        run_due()


def run_here():
    call_command("ticker", "run", calls.log_token.name, "--here", stdout=StringIO())


@pytest.mark.django_db(transaction=True)
@pytest.mark.parametrize("run", [get_stored_log, run_in_virtual_time, run_failing_job, run_here])
def test_inline_run_restores_logging(logger, run):
    logger.handlers = [build_handler()]
    level = logging.root.level

    run()

    assert Job.objects.get().attempt_logs.get().log
    assert logging.Logger.callHandlers.__module__ == logging.Handler.handle.__module__ == "logging"
    assert logging.root.level == level


class Credentials(pydantic.BaseModel):
    password: SecretStr


class Account(pydantic.BaseModel):
    credentials: list[Credentials]


@dataclass
class Login:
    password: SecretStr


class Options(TypedDict):
    password: SecretStr


class Pair(NamedTuple):
    password: SecretStr


def reject_value(value):
    raise ValueError(f"{value} is too short")


type Tokens = list["SecretStr"]


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        (SecretStr, TOKEN),
        (SecretStr, [TOKEN]),
        (SecretBytes, TOKEN.encode()),
        (Secret[str], TOKEN),
        (SecretStr | None, TOKEN),
        (NewType("Token", SecretStr), TOKEN),
        (Annotated[SecretStr, pydantic.BeforeValidator(reject_value)], TOKEN),
        (Tokens, [TOKEN]),
        (dict[SecretStr, int], {TOKEN: "x"}),
        (Account, {"credentials": [{"password": TOKEN}]}),
        (Login, {"password": TOKEN}),
        (Options, {"password": TOKEN}),
        (Pair, [TOKEN]),
    ],
)
def test_secret_argument_is_never_quoted(annotation, value):
    def function(token):
        pass

    function.__annotations__ = {"token": annotation}
    declared = ticker_function(function)

    with pytest.raises(TickerValidationError, match=r"'token'.*secret") as rejected:
        declared.enqueue(value)
    with pytest.raises(TickerValidationError) as not_a_list:
        declared.enqueue_many({"token": value})
    with pytest.raises(TickerValidationError) as not_a_dict:
        declared.enqueue_many([[value]])

    for caught in (rejected, not_a_list, not_a_dict):
        assert TOKEN not in "".join(traceback.format_exception(caught.value))
    assert not Job.objects.exists()


def test_stored_secret_that_is_now_invalid_is_not_quoted():
    job = Job.objects.create(function="login", arguments={"token": [TOKEN]})

    @ticker_function("login")
    def login(token: SecretStr):
        pass

    drain_jobs()

    attempt = job.attempt_logs.get()
    assert "'token'" in attempt.error
    assert TOKEN not in attempt.error + attempt.traceback
