"""`manage.py ticker`: parses arguments, calls a subcommand's handler and prints its result."""

import inspect
import json
import sys
from argparse import SUPPRESS, ArgumentParser
from collections.abc import Callable
from contextlib import nullcontext, redirect_stdout
from functools import partial
from typing import Any

from django import db
from django.core.management import BaseCommand, CommandError
from django.core.serializers.json import DjangoJSONEncoder

from django_ticker.exceptions import TickerValidationError
from django_ticker.management import subcommands
from django_ticker.text import to_single_line

type Handler = Callable[..., subcommands.CommandResult]


class _StandardOptions(BaseCommand):
    """Django's options, without defaults: a subparser's would overwrite `ticker -v2 list`."""

    def add_base_argument(self, parser: Any, *args: Any, **kwargs: Any) -> None:
        super().add_base_argument(parser, *args, **kwargs | {"default": SUPPRESS})


class Command(BaseCommand):
    help = "Lists, explains and manages jobs and crons."

    def add_arguments(self, parser: ArgumentParser) -> None:
        subparsers = parser.add_subparsers(metavar="SUBCOMMAND", required=True)
        base = _StandardOptions().create_parser("", "", add_help=False, argument_default=SUPPRESS)

        def add_parser(name: str, handler: Handler, text: str) -> Callable[..., object]:
            subparser = subparsers.add_parser(name, help=text, description=text, parents=[base])
            subparser.set_defaults(handler=handler)
            subparser.add_argument("--json", action="store_true", help="print JSON")
            return subparser.add_argument

        add_parser("list", subcommands.list_crons, "Show each cron.")

        add = add_parser("why", subcommands.explain_subject, "Explain a job's or cron's state.")
        add("subject", metavar="ID-or-NAME")

        add = add_parser("run", subcommands.run_job, "Enqueue a cron or a function now.")
        add("name")
        add("--arguments", metavar="JSON", help="an object of arguments by parameter name")
        add("--key", help="with --on-conflict and --unique-for, as in using()")
        add("--on-conflict", metavar="keep|replace")
        add("--unique-for", metavar="S")
        add("--here", action="store_true", help="run it in this terminal")

        for action in ("pause", "resume"):
            handler = partial(subcommands.set_paused, action == "pause")
            add = add_parser(action, handler, f"{action.title()} crons, a queue or a function.")
            add("names", nargs="*", metavar="CRON")
            add("--queue", metavar="NAME")
            add("--function", metavar="NAME")

        add = add_parser("cancel", subcommands.cancel_jobs, "Cancel jobs.")
        add("ids", nargs="*", metavar="ID")
        add("--function", metavar="NAME", help="with --key, instead of ids")
        add("--key")

        add = add_parser("retry", subcommands.retry_jobs, "Run finished jobs again.")
        add("ids", nargs="*", metavar="ID")
        add("--function", metavar="NAME", help="all its failed jobs, instead of ids")

        add = add_parser("backfill", subcommands.backfill_cron, "Run past slots that never ran.")
        add("name")
        add("start", help="such as '2030-01-31 09:00', in the cron's zone")
        add("end", nargs="?", help="included (default: now)")
        add("--force", action="store_true", help="even if that history was pruned")

        add_parser("prune", subcommands.prune_jobs, "Delete history that is past its retention.")

        add = add_parser("health", subcommands.report_health, "List problems; exit 1 if unhealthy.")
        add("--max-wait", metavar="S", help="how long a due job may wait (default: 300)")

    def get_check_kwargs(self, options: Any) -> Any:
        return {"databases": []}  # `handle` reports an unavailable database in one line.

    def handle(self, *, handler: Handler, **options: Any) -> None:
        arguments = {name: options[name] for name in inspect.signature(handler).parameters}
        cause: Exception | None = None
        try:
            # Keep a job's printed output out of the JSON.
            with redirect_stdout(sys.stderr) if options["json"] else nullcontext():
                result = handler(**arguments)
        except (TickerValidationError, db.Error) as error:
            message, cause = str(error), error
            if isinstance(error, db.Error):
                first_line = message.strip().partition("\n")[0]
                message = f"The database is down or not migrated: {first_line}"
            result = subcommands.CommandResult("", {"ok": False, "error": message}, message)
        if options["json"]:
            self.stdout.write(json.dumps(result.data, cls=DjangoJSONEncoder, indent=2))
        elif result.text:
            self.stdout.write(result.text)
        if result.error:
            raise CommandError(to_single_line(result.error)) from cause
