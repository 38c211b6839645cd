"""Parses request bodies into field values and chains. Errors are keyed by the field's full path.

`Serializer.is_valid` is not used: DRF's fields would parse each option before `options.py` does,
and differently. They reject `"timeout": "90m"`, coerce numbers to text and ignore unknown fields.
Nested serializers also recurse, so they cannot reach `MAX_DEPTH`.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from django.core.exceptions import NON_FIELD_ERRORS

from django_ticker.api.serializers import NewTickerJobSerializer
from django_ticker.exceptions import TickerValidationError, format_suggestion
from django_ticker.operations import attach_item_index
from django_ticker.options import read_option, read_options
from django_ticker.registry import registry
from django_ticker.workflows.builder import MAX_DEPTH, MAX_STEPS, Chain, Group, Step

MAX_BATCH_SIZE = 10_000
_REQUIRED_MESSAGE = "This field is required."


@cache
def _get_field_names(serializer_class: Any) -> tuple[set[str], set[str], set[str]]:
    fields = serializer_class().fields
    writable = {name for name in fields if not fields[name].read_only}
    return set(fields), writable, {name for name in writable if fields[name].required}


def parse_object(serializer_class: Any, body: object, *, partial: bool = False) -> dict[str, Any]:
    """Return the writable fields. Read-only ones are ignored, so a response can be sent back."""
    if not isinstance(body, dict):
        raise TickerValidationError(f"Expected a JSON object, got {type(body).__name__}.")
    known, writable, required = _get_field_names(serializer_class)
    errors = {
        name[:100]: f"Unknown field.{format_suggestion(name, writable)}"
        for name in list(body.keys() - known)[:10]
    }
    errors |= dict.fromkeys(() if partial else required - body.keys(), _REQUIRED_MESSAGE)
    if errors:
        raise TickerValidationError(errors)
    return {name: value for name, value in body.items() if name in writable}


def validate_batch(body: object) -> list[Any]:
    if not isinstance(body, list):
        raise TickerValidationError(f"A batch must be a JSON array, got {type(body).__name__}.")
    if len(body) > MAX_BATCH_SIZE:
        raise TickerValidationError(
            f"A batch must have at most {MAX_BATCH_SIZE:,} items, got {len(body):,}. Split it."
        )
    return body


def parse_items[T](bodies: Sequence[object], parse_item: Callable[[object], T]) -> list[T]:
    items = []
    for index, body in enumerate(bodies):
        with attach_item_index(index):
            items.append(parse_item(body))
    return items


def get_errors_by_path(error: TickerValidationError, *path: object) -> dict[str, list[str]]:
    messages = TickerValidationError(error.update_error_dict({})).message_dict
    return {
        ".".join(map(str, path if name == NON_FIELD_ERRORS else (*path, name))) or "detail": texts
        for name, texts in messages.items()
    }


@dataclass
class _Node:
    body: object
    parent: _Node | None = None
    path_segment: str = ""  # Relative to `parent`, such as "children.0".
    depth: int = 1
    values: dict[str, Any] = field(default_factory=dict)
    nested: dict[str, list[_Node]] = field(default_factory=dict)  # By "children" or "group".
    chain: Any = None


def parse_chain(body: object) -> Chain:
    """Iterative, because `MAX_DEPTH` levels would exceed Python's recursion limit."""
    nodes = [_Node(body)]
    for node in nodes:
        with _attach_node_path(node):
            _expand_node(node)
        nodes += [child for children in node.nested.values() for child in children]
        if len(nodes) > 2 * MAX_STEPS:
            raise TickerValidationError(f"A chain must have at most {MAX_STEPS:,} steps.")
    for node in reversed(nodes):
        with _attach_node_path(node):
            _build_node_chain(node)
    return nodes[0].chain  # type: ignore[no-any-return]


@contextmanager
def _attach_node_path(node: _Node) -> Iterator[None]:
    try:
        yield
    except TickerValidationError as error:
        if node.parent is None:
            raise
        segments = []
        while node.parent:
            segments.append(node.path_segment)
            node = node.parent
        raise TickerValidationError(get_errors_by_path(error, *reversed(segments))) from None


def _expand_node(node: _Node) -> None:
    if node.depth > MAX_DEPTH:
        raise TickerValidationError(f"A chain must be at most {MAX_DEPTH:,} deep.")
    node.values = parse_object(NewTickerJobSerializer, node.body)
    for name in node.values.keys() & {"children", "group"}:
        if not isinstance(items := node.values.pop(name), list):
            message = f"{name} must be a JSON array, got {type(items).__name__}."
            raise TickerValidationError({name: message})
        node.nested[name] = [
            _Node(item, node, f"{name}.{index}", node.depth + 1)
            for index, item in enumerate(items[: MAX_STEPS + 1])
        ]


def _build_node_chain(node: _Node) -> None:
    options = dict(node.values)
    read_option("run_condition", options.pop("run_condition", None))
    if "group" in node.nested:
        if name := min(options.keys() - {"description"}, default=None):
            message = f"{name} cannot be set on a group. Set it on the members."
            raise TickerValidationError({name: message})
        node.chain = Group((member.chain for member in node.nested["group"]), **options)
    elif "function" not in options:
        raise TickerValidationError({"function": _REQUIRED_MESSAGE})
    else:
        spec = registry.get_function_or_raise(read_option("function", options.pop("function")))
        arguments = spec.signature.encode(options.pop("arguments", {}))
        options = read_options(options, options)
        spec.check_retries(options.get("retries"))
        node.chain = Step(spec, options, arguments)
    for child in node.nested.get("children", ()):
        node.chain = node.chain.with_child(child.chain, child.values.get("run_condition"))
