"""Resolves and inspects the annotations of a function's parameters."""

import inspect
import sys
import typing
from annotationlib import Format, ForwardRef
from collections.abc import Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any, Unpack, get_args, get_origin, get_type_hints, is_typeddict

EMPTY = inspect.Parameter.empty


def get_namespace(function: object) -> dict[str, Any]:
    """The names that the function's annotations can refer to."""
    namespace = getattr(function, "__globals__", None)
    if namespace is None:
        namespace = getattr(inspect.getmodule(function), "__dict__", {})
    return namespace | {each.__name__: each for each in getattr(function, "__type_params__", ())}


def resolve_annotation(annotation: object, namespace: dict[str, Any]) -> Any:
    """Evaluate forward references at any depth. One that is undefined counts as no annotation."""
    if isinstance(annotation, type):
        return annotation
    annotated_object = SimpleNamespace(__annotations__={"value": annotation})
    with suppress(Exception):
        return get_type_hints(annotated_object, namespace, {}, include_extras=True)["value"]
    return EMPTY if isinstance(annotation, str | ForwardRef) else annotation


def get_unpacked_keywords(annotation: object) -> dict[str, Any]:
    """The annotation of each keyword that `**kwargs: Unpack[SomeTypedDict]` declares."""
    if get_origin(annotation) is not Unpack or not is_typeddict(get_args(annotation)[0]):
        return {}
    hints = get_type_hints(get_args(annotation)[0], include_extras=True, format=Format.FORWARDREF)
    return {name: _strip_qualifiers(hint) for name, hint in hints.items()}


def _strip_qualifiers(hint: Any) -> Any:
    while get_origin(hint) in (typing.Required, typing.NotRequired, typing.ReadOnly):
        (hint,) = get_args(hint)
    return hint


def contains_secret(annotation: object) -> bool:
    """Whether one of pydantic's secret types occurs anywhere in the annotation."""
    from pydantic import Secret, SecretBytes, SecretStr  # pydantic is slow to import.

    pending, visited = [annotation], dict[int, object]()
    while pending and len(visited) < 10_000:
        if id(current := pending.pop()) in visited:
            continue
        visited[id(current)] = current  # The reference keeps its id from being reused.
        if isinstance(current, type) and issubclass(current, Secret | SecretStr | SecretBytes):
            return True
        with suppress(Exception):  # A lazily evaluated part may name something undefined.
            pending.extend(_iterate_parts(current))
    return bool(pending)


def _iterate_parts(annotation: Any) -> Iterator[object]:
    yield get_origin(annotation)
    yield from get_args(annotation)
    if isinstance(annotation, type):
        yield from (field.annotation for field in getattr(annotation, "model_fields", {}).values())
        yield from getattr(annotation, "__orig_bases__", ())
        yield from get_type_hints(annotation, format=Format.FORWARDREF).values()
    elif hasattr(annotation, "__value__"):  # A `type` statement.
        module = sys.modules.get(annotation.__module__)
        yield resolve_annotation(annotation.__value__, getattr(module, "__dict__", {}))
    else:  # A `NewType` or a `TypeVar`.
        yield from (getattr(annotation, name, None) for name in ("__supertype__", "__bound__"))
        yield from getattr(annotation, "__constraints__", ())
