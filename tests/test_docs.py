"""Runs the manual's examples, and checks its links and commands."""

import re
import shlex
import sys
from types import ModuleType

import pytest
from django.core.management import load_command_class

from django_ticker import signals
from django_ticker.conf import TickerSettings, conf
from django_ticker.decorators import run_seeders
from django_ticker.options import DECLARATION_OPTIONS, ENQUEUE_OPTIONS
from django_ticker.testing import run_due
from tests.support.jobs import get_check_errors
from tests.support.workers import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def get_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@each_page
def test_python_examples_run(page, db, settings, monkeypatch, caplog):
    module = ModuleType("example")
    monkeypatch.setitem(sys.modules, "example", module)
    monkeypatch.setattr(signals.cron_overdue, "receivers", [])

    for block in get_code_blocks(page, "python"):
        exec(compile(block, page.name, "exec"), vars(module))
    settings.TICKER = getattr(module, "TICKER", {})

    assert get_check_errors() == []
    for name, test in vars(module).items():
        if name.startswith("test_"):
            test(db)
    run_seeders()
    run_due()
    assert "ERROR" not in caplog.text


@each_page
def test_commands_parse(page):
    text = "".join(get_code_blocks(page, "sh") + get_code_blocks(page, "ini"))
    for name, arguments in re.findall(r"manage\.py (ticker|runticker)(.*)", text):
        load_command_class("django_ticker", name).create_parser("", name).parse_args(
            shlex.split(arguments)
        )


@each_page
def test_links_resolve(page):
    for path, anchor in re.findall(r"\]\(([\w./-]+)(?:#([\w-]+))?\)", page.read_text()):
        assert (page.parent / path).exists(), path
        if anchor:
            headings = re.findall(
                r"^#+ (.*)", (page.parent / path).read_text().lower(), re.MULTILINE
            )
            assert anchor in [heading.replace(" ", "-") for heading in headings]


def test_the_reference_has_every_option_and_each_settings_default(settings):
    reference, example = ROOT / "docs/reference.md", {}
    names = [name for name in vars(TickerSettings) if name.isupper()]
    defaults = {name: getattr(conf, name) for name in names}

    exec(get_code_blocks(reference, "python")[0], example)
    settings.TICKER = example["TICKER"]

    assert {name: getattr(conf, name) for name in settings.TICKER} == defaults
    assert all(
        f"`{name}`" in reference.read_text() for name in (*DECLARATION_OPTIONS, *ENQUEUE_OPTIONS)
    )


def test_ci_runs_the_readmes_test_command():
    assert (
        get_code_blocks(ROOT / "README.md", "sh")[0].splitlines()[-1]
        in (ROOT / ".ci/run").read_text()
    )
