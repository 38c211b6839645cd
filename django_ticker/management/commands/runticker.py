"""`manage.py runticker`: starts a worker."""

import logging
import os
from argparse import ArgumentParser
from contextlib import ExitStack, closing
from typing import Any

from django.core.exceptions import ImproperlyConfigured
from django.core.management import BaseCommand, CommandError
from django.db import connections

from django_ticker.exceptions import TickerValidationError, attach_field_error, format_suggestion
from django_ticker.management.worker_options import parse_start_method, parse_worker_options
from django_ticker.models.base import get_database_alias
from django_ticker.registry import registry
from django_ticker.text import to_single_line
from django_ticker.validators import allow_empty, build_integer_parser
from django_ticker.worker.bootstrap import EXECUTOR_VARIABLE
from django_ticker.worker.coordinator import Coordinator, WorkerError
from django_ticker.worker.launcher import Launcher, resume_spawned_process
from django_ticker.worker.options import WorkerOptions
from django_ticker.worker.shutdown import Shutdown

logger = logging.getLogger("django_ticker")


class Command(BaseCommand):
    help = "Runs jobs and crons. Start as many as you like, on any hosts that share the database."

    _is_from_command_line = False

    def add_arguments(self, parser: ArgumentParser) -> None:
        add, default = parser.add_argument, WorkerOptions()
        add("--queues", metavar="A,B", help="the queues to serve (default: all)")
        add("--exclude-queues", metavar="A,B", help="serve all queues but these")
        add("--queue-limit", action="append", metavar="QUEUE=N", help="cap a queue's running jobs")
        add("--threads", default=default.threads, metavar="N", help="sync jobs per process")
        add("--reserved-threads", metavar="N", help="extra threads for crons and urgent jobs")
        add("--processes", default=default.processes, metavar="N", help="processes that run jobs")
        add("--async-jobs", default=default.async_jobs, metavar="N", help="async jobs per process")
        add("--start-method", default="auto", metavar="METHOD", help="auto, fork or spawn")
        add("--once", action="store_true", help="run what is due, and its children, then exit")
        add("--reload", action="store_true", help="restart when the code changes")
        add("--shutdown-grace", metavar="S", help="seconds that jobs get to finish at shutdown")
        add("--max-memory", metavar="MB", help="replace a process that grows past this")
        add("--health-port", metavar="N", help="serve /live and /ready on this port")
        add("--health-host", default="", metavar="HOST", help="its address (default: all)")

    def get_check_kwargs(self, options: Any) -> Any:
        return {"databases": []}  # The worker waits for an unavailable database.

    def run_from_argv(self, argv: list[str]) -> None:
        self._is_from_command_line = True
        super().run_from_argv(argv)

    def execute(self, *args: Any, **options: Any) -> str | None:
        if (handles := os.environ.pop(EXECUTOR_VARIABLE, None)) is not None:
            return resume_spawned_process(handles)  # type: ignore[func-returns-value]
        return super().execute(*args, **options)

    def handle(self, **options: Any) -> None:
        if options.get("skip_checks"):  # Otherwise, invalid crons would be omitted silently.
            self.check(tags=["django_ticker"])
        try:
            self._run_worker(parse_worker_options(options), options)
        except (TickerValidationError, ImproperlyConfigured, WorkerError) as error:
            raise CommandError(to_single_line(str(error))) from None

    def _run_worker(self, worker_options: WorkerOptions, options: dict[str, Any]) -> None:
        with attach_field_error("--health-port"):
            port = allow_empty(build_integer_parser(1, 65_535))(options["health_port"])
        method = parse_start_method(options["start_method"])
        _validate_database()
        shutdown, reloader = Shutdown(worker_options.shutdown_grace), None
        with ExitStack() as stack:
            stack.enter_context(shutdown.handle_signals())
            launcher = Launcher(method, is_from_command_line=self._is_from_command_line)
            stack.enter_context(closing(launcher))
            self._configure_logging(stack, options["verbosity"])
            coordinator = Coordinator(worker_options, launcher, shutdown)
            if port:
                from django_ticker.worker.probes import serve_probes

                try:
                    stack.enter_context(serve_probes(coordinator, options["health_host"], port))
                except OSError as error:
                    raise CommandError(f"--health-port {port} can't be opened: {error}") from None
            if options["reload"]:
                from django_ticker.worker.reload import Reloader

                (reloader := Reloader(shutdown)).start()
            if options["verbosity"]:
                self._print_banner(coordinator, launcher)
            coordinator.run()
        if reloader:
            reloader.restart_if_changed()

    def _configure_logging(self, stack: ExitStack, verbosity: int) -> None:
        if verbosity > 1 or not logger.hasHandlers():
            handler = logging.StreamHandler()
            handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
            stack.callback(logger.setLevel, logger.level)
            stack.callback(logger.removeHandler, handler)
            logger.addHandler(handler)
            logger.setLevel([logging.WARNING, logging.INFO, logging.DEBUG][min(verbosity, 2)])

    def _print_banner(self, coordinator: Coordinator, launcher: Launcher) -> None:
        options, vendor = coordinator.options, connections[get_database_alias()].vendor
        queues = ", ".join(options.queues) or "all"
        if options.excluded_queues:
            queues += f" but {', '.join(options.excluded_queues)}"
        if limits := [f"{name}={limit}" for name, limit in options.queue_limits.items()]:
            queues += f" (limits: {', '.join(limits)})"
        self.stdout.write(
            f"django-ticker worker {coordinator.worker} on {vendor}\n"
            f"  queues: {queues}\n"
            f"  functions: {len(registry.functions)}, declared crons: {len(registry.crons)}\n"
            f"  processes: {options.processes}, each with {options.threads} threads, "
            f"{options.reserved_threads} reserved threads and {options.async_jobs} async jobs\n"
            f"  start method: {to_single_line(launcher.description)}"
        )
        declared_queues = {spec.queue_name for spec in registry.functions.values()}
        named_queues = {*options.queues, *options.excluded_queues, *options.queue_limits}
        for queue in sorted(named_queues - declared_queues):
            if hint := format_suggestion(queue, declared_queues - named_queues):
                self.stdout.write(f"  No function names queue {queue}.{hint}")
        self.stdout.flush()


def _validate_database() -> None:
    connection = connections[get_database_alias()]
    if connection.vendor == "sqlite" and connection.is_in_memory_db():  # type: ignore[attr-defined]
        raise ImproperlyConfigured(
            "A worker's processes can't share an in-memory database. Give SQLite a file, "
            "or in a test, use django_ticker.testing.run_due()."
        )
