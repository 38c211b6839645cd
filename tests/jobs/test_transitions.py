import ast
from dataclasses import replace

from django_ticker.jobs.transitions import CANCEL
from tests.support.workers import ROOT

WRITING_CALLS = {
    "update",
    "update_unchecked",
    "update_nodes",
    "update_by_ids",
    "_replace",
    "create",
}


def find_status_writes(tree):
    """Yield each expression that is stored as a job's status."""
    for node in ast.walk(tree):
        match node:
            case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name)) if (
                name in WRITING_CALLS
            ):
                yield from (each.value for each in node.keywords if each.arg == "status")
            case ast.Dict():
                pairs = zip(node.keys, node.values, strict=True)
                yield from (value for key, value in pairs if getattr(key, "value", "") == "status")
            case ast.Assign(
                targets=[ast.Attribute(attr="status") | ast.Subscript(slice=ast.Constant("status"))]
            ):
                yield node.value


def test_only_the_state_machine_names_a_status_to_store():
    writers = {
        path.relative_to(ROOT / "django_ticker").as_posix()
        for path in (ROOT / "django_ticker").rglob("*.py")
        for value in find_status_writes(ast.parse(path.read_text()))
        if any(getattr(node, "id", "") == "Status" for node in ast.walk(value))
    }
    assert writers == {"jobs/transitions.py"}


def test_transitions_with_equal_fields_are_distinct():
    assert len({CANCEL, replace(CANCEL)}) == 2
