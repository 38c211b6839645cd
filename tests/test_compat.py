"""Each test fails if the private name behind one `compat` function changes."""

import ast
import asyncio
import dataclasses
import logging
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from asgiref.sync import SyncToAsync, sync_to_async
from django.db import connection, models, transaction
from django.db.models.signals import pre_delete
from django.dispatch import Signal
from django.tasks import TaskResult
from drf_spectacular.openapi import AutoSchema

from django_ticker import compat
from tests.project.app.models import Note
from tests.support.workers import ROOT

# Names with an underscore that Django or Python documents.
DOCUMENTED_NAMES = {
    *("_meta", "_state", "_base_manager", "_default_manager"),
    *("_asdict", "_fields", "_make", "_replace", "_exit"),
}


def test_no_other_module_uses_a_private_name_of_another_package():
    paths = [path for path in (ROOT / "django_ticker").rglob("*.py") if path.name != "compat.py"]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined = {
        node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    defined |= {node.id for node in nodes if isinstance(node, ast.Name)}
    defined |= {
        node.attr
        for node in attributes
        if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self"
    }
    used = {node.attr for node in attributes if node.attr[0] == "_" and node.attr[1] != "_"}

    assert used - defined - DOCUMENTED_NAMES == set()


def test_names():
    assert callable(getattr(logging.Logger, compat.LOGGER_DISPATCH_METHOD))
    assert compat.TASK_RETURN_VALUE_FIELD in [each.name for each in dataclasses.fields(TaskResult)]
    assert compat.get_caller_module_name(0) == __name__
    hooks = [name for name in vars(compat.SchemaHooksMixin) if name[0] == "_" and name[1] != "_"]
    assert [hasattr(AutoSchema, name) for name in hooks] == [True, True]


def test_run_exit_functions():
    code = (
        "import atexit, os; from django_ticker import compat;"
        "atexit.register(os.write, 1, b'ran'); compat.run_exit_functions(); os._exit(0)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], cwd=ROOT) == b"ran"


def test_finalizers_and_interpreter_flags():
    code = (
        "import weakref; from django_ticker import compat\n"
        "weakref.finalize(compat, print, 'skipped'); compat.skip_finalizers_at_exit()\n"
        "weakref.finalize(compat, print, compat.get_interpreter_flags())"
    )

    output = subprocess.check_output([sys.executable, "-OO", "-c", code], text=True, cwd=ROOT)

    assert output.startswith("['-OO'")
    assert "skipped" not in output


def test_get_thread_target():
    assert compat.get_thread_target(threading.Thread(target=print)) is print


def test_set_default_sync_executor(monkeypatch):
    monkeypatch.setattr(SyncToAsync, "single_thread_executor", None)
    with ThreadPoolExecutor(1, "custom") as executor:
        compat.set_default_sync_executor(executor)
        assert asyncio.run(sync_to_async(threading.current_thread)()).name == "custom_0"


def test_signal_receivers():
    signal = Signal()
    assert not compat.is_connected(signal)

    def receiver(**kwargs): ...

    signal.connect(receiver, sender=Note)
    assert (compat.is_connected(signal), compat.get_receiver_ids(signal)) == (True, [id(receiver)])


def test_build_stored_instance(db):
    pk = Note.objects.create(text="old").pk
    compat.build_stored_instance(Note, {"id": pk, "text": "new"}, "default").save()
    assert list(Note.objects.values_list("pk", "text")) == [(pk, "new")]


def test_delete_without_cascade(db):
    def fail(**kwargs):
        pytest.fail("The deletion collector ran.")

    Note.objects.create()
    pre_delete.connect(fail, Note)
    try:
        compat.delete_without_cascade(Note.objects.all())
    finally:
        pre_delete.disconnect(fail, Note)
    assert not Note.objects.exists()


def test_queryset_inspection(db):
    notes = Note.objects.all()
    assert [compat.get_explicit_alias(each) for each in (notes, notes.using("a"))] == [None, "a"]
    assert [compat.is_sliced(each) for each in (notes, notes[:1])] == [False, True]
    assert not compat.is_subquery(notes.query.get_compiler("default"))
    assert compat.is_subquery(models.Subquery(notes).query.get_compiler("default"))

    Note.objects.bulk_create([Note(text="a"), Note(text="b")])
    assert not compat.get_filter_condition(notes)
    assert notes.filter(compat.get_filter_condition(notes.filter(text="a"))).get().text == "a"


@pytest.mark.only_on("mariadb")
def test_mariadb_schema(db):
    constraint = models.UniqueConstraint(fields=["text"], name="unique_text")
    statement = constraint.create_sql(Note, connection.schema_editor())
    compat.make_first_column_descending(statement)

    assert compat.is_mariadb(connection)
    assert "`text` DESC" in str(statement)


def test_transaction_internals(transactional_db):
    calls, block = [], transaction.atomic()
    compat.allow_durable_blocks(block)
    with block:
        depth = compat.get_atomic_depth(connection)
        with transaction.atomic(durable=True):
            assert compat.get_atomic_depth(connection) == depth + 1
        transaction.on_commit(lambda: calls.append("first"))
        start_index = compat.count_commit_callbacks(connection)
        transaction.on_commit(lambda: calls.append("deferred"))
        with compat.defer_commit_callbacks(connection, start_index):
            transaction.on_commit(lambda: calls.append("second"))

    assert calls == ["first", "second", "deferred"]
