"""Detects a decorator above a declaration, which direct calls run and workers don't."""

import gc
import sys
from collections.abc import Iterator
from types import FunctionType, ModuleType

_MAX_REFERENCE_DEPTH = 12


def find_outer_decorator_problems(
    name: str, function: object, declared: object, decorator: str
) -> Iterator[str]:
    """`decorator` was applied to `function` and returned `declared`."""
    bound: object = sys.modules.get(getattr(function, "__module__", ""))
    for part in getattr(function, "__qualname__", "<unnamed>").split("."):
        bound = getattr(bound, "__dict__", {}).get(part)
    if type(bound) is staticmethod:
        bound = bound.__func__
    # The name may be bound to this declaration, a later one, or the undecorated function.
    if type(bound) is not type(declared) and _has_reference(bound, declared):
        yield format_outer_decorator_problem(name, decorator)


def format_outer_decorator_problem(name: str, decorator: str) -> str:
    return (
        f"{name}: A decorator is applied above {decorator}, so workers would call the function "
        f"without it. Make {decorator} the outermost decorator."
    )


def _has_reference(root: object, target: object) -> bool:
    """Not every decorator sets `__wrapped__`, so closures and attributes are searched too."""
    level, visited = [root], set[int]()
    for _ in range(_MAX_REFERENCE_DEPTH):
        if any(each is target for each in level):
            return True
        unvisited = {id(each): each for each in level if id(each) not in visited}
        visited.update(unvisited)
        level = [part for each in unvisited.values() for part in _get_references(each)]
        if len(level) > 10_000:
            break
    return False


def _get_references(value: object) -> list[object]:
    if type(value) is FunctionType:  # Not its globals, which reach everything.
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
    return [] if issubclass(type(value), type | ModuleType) else gc.get_referents(value)
