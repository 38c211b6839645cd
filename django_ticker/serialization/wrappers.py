"""Computes the signature that a decorated function presents to its caller.

`inspect.signature` reports the innermost function's, which is wrong for a decorator that supplies
or consumes parameters.
"""

import dis
import inspect
from annotationlib import Format
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from inspect import Parameter
from types import FunctionType, MethodType
from typing import Any, NamedTuple

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)

# The default of a parameter that a decorator may supply.
SUPPLIED: Any = object()


class CallSignature(NamedTuple):
    parameters: list[Parameter]
    # The function in whose module the annotations were written.
    innermost: object
    # A wrapper can tell whether an argument was passed by position or by keyword.
    is_wrapped: bool = False


class _InnerCall(NamedTuple):
    """How a wrapper calls the function that it wraps."""

    leading_count: int  # Positional arguments before `*args`.
    may_supply_others: bool


def get_call_signature(function: Any) -> CallSignature:
    if isinstance(function, partial):
        return _apply_binding(
            function.func, lambda stub: partial(stub, *function.args, **function.keywords)
        )
    if isinstance(function, MethodType):
        return _apply_binding(function.__func__, lambda stub: MethodType(stub, function.__self__))
    if (wrapped := getattr(function, "__wrapped__", None)) is not None:
        inner = get_call_signature(wrapped)
        if getattr(function, "__signature__", None) is not None:
            parameters = get_parameters(function)
        else:
            parameters = _merge_parameters(function, inner.parameters)
        return CallSignature(parameters, inner.innermost, is_wrapped=True)
    call = inspect.getattr_static(type(function), "__call__", None)
    if isinstance(call, FunctionType) and not hasattr(function, "__signature__"):
        return get_call_signature(MethodType(call, function))
    return CallSignature(get_parameters(function), function)


def get_parameters(function: Any, *, follow_wrapped: bool = True) -> list[Parameter]:
    try:
        signature = inspect.signature(
            function, follow_wrapped=follow_wrapped, annotation_format=Format.FORWARDREF
        )
    except ValueError:  # Some built-ins have no signature.
        return []
    return list(signature.parameters.values())


def _apply_binding(function: object, bind: Callable[[Any], object]) -> CallSignature:
    """Remove the parameters that a partial or a bound method fills, by the rules of `inspect`."""
    inner = get_call_signature(function)

    def stub() -> None: ...

    vars(stub)["__signature__"] = inspect.Signature(inner.parameters)
    return inner._replace(parameters=get_parameters(bind(stub)))


def _merge_parameters(wrapper: object, inner: list[Parameter]) -> list[Parameter]:
    """The wrapper's named parameters, and those of `inner` that its variadic ones reach."""
    if type(wrapper) is FunctionType:  # Not a proxy that only claims to be one.
        outer = get_parameters(wrapper, follow_wrapped=False)
    else:
        outer = list(map(Parameter, ("args", "kwargs"), _VARIADIC, strict=True))
    annotations = {each.name: each.annotation for each in inner}
    merged = {
        each.name: each.replace(annotation=annotations.get(each.name, each.annotation))
        for each in outer
        if each.kind not in _VARIADIC
    }
    args_name, kwargs_name = (
        next((each.name for each in outer if each.kind is kind), None) for kind in _VARIADIC
    )
    call = _find_inner_call(wrapper, args_name, kwargs_name)
    may_follow_default = any(
        each.kind in _POSITIONAL and each.default is not each.empty for each in merged.values()
    )
    for index, each in enumerate(inner):
        if each.name in merged or (each.kind in _POSITIONAL and index < call.leading_count):
            continue
        if (kind := _get_outer_kind(each, bool(args_name), bool(kwargs_name))) is None:
            continue
        is_optional = call.may_supply_others or may_follow_default
        if is_optional and each.default is each.empty and kind not in _VARIADIC:
            each = each.replace(default=SUPPLIED)
        merged[each.name] = each.replace(kind=kind)
    # Whatever precedes a positional-only parameter is positional-only too.
    parameters = list(merged.values())
    kinds = [each.kind for each in parameters]
    for index, each in enumerate(parameters):
        if each.kind in _POSITIONAL and Parameter.POSITIONAL_ONLY in kinds[index:]:
            parameters[index] = each.replace(kind=Parameter.POSITIONAL_ONLY)
    return sorted(parameters, key=lambda each: each.kind)


def _get_outer_kind(parameter: Parameter, has_args: bool, has_kwargs: bool) -> Any:
    """The kind that an inner parameter has for the wrapper's caller. None if it is unreachable."""
    if parameter.kind is not Parameter.POSITIONAL_OR_KEYWORD:
        is_reachable = has_args if parameter.kind <= Parameter.VAR_POSITIONAL else has_kwargs
        return parameter.kind if is_reachable else None
    if has_args:
        return parameter.kind if has_kwargs else Parameter.POSITIONAL_ONLY
    return Parameter.KEYWORD_ONLY if has_kwargs else None


def _find_inner_call(wrapper: Any, args_name: str | None, kwargs_name: str | None) -> _InnerCall:
    """Read `wrapped(a, b, *args, **kwargs)` from bytecode, since source files change on deploy.

    Any other form is assumed to forward positional arguments unshifted, and maybe to add more.
    """
    unknown = _InnerCall(0, may_supply_others=True)
    if type(wrapper) is not FunctionType or not args_name:
        return unknown
    wrapped_names = set()
    for name, cell in zip(wrapper.__code__.co_freevars, wrapper.__closure__ or (), strict=True):
        with suppress(ValueError):  # An empty cell.
            if cell.cell_contents is vars(wrapper)["__wrapped__"]:
                wrapped_names.add(name)
    instructions = list(dis.get_instructions(wrapper))
    operations = [_format_instruction(each) for each in instructions]
    forwarding = ["BUILD_MAP 0", f"LOAD {kwargs_name}", "DICT_MERGE 1", "CALL_FUNCTION_EX None"]
    calls = []
    for start, callee in enumerate(instructions[:-1]):
        is_callee = callee.opname == "LOAD_DEREF" and operations[start + 1] == "PUSH_NULL None"
        if not is_callee or callee.argval not in wrapped_names:
            continue
        leading_count, end = 0, start + 3
        if operations[start + 2] != f"LOAD {args_name}":
            # The list of leading arguments has the source position of the call that it is for.
            for index in range(start + 2, len(instructions) - 2):
                if (
                    instructions[index].opname == "BUILD_LIST"
                    and _get_position(instructions[index]) == _get_position(callee)
                    and operations[index + 1 : index + 3] == [f"LOAD {args_name}", "LIST_EXTEND 1"]
                ):
                    leading_count, end = instructions[index].argval, index + 4
                    break
            else:
                return unknown
        calls.append(_InnerCall(leading_count, operations[end : end + 4] != forwarding))
    if len({call.leading_count for call in calls}) != 1:
        return unknown
    uses = [
        (each.opname, name)
        for each in instructions
        if "_FAST" in each.opname or each.opcode in dis.hasfree
        for name in (each.argval if isinstance(each.argval, tuple) else [each.argval])
    ]
    may_change_arguments = sum(name == kwargs_name for _, name in uses) > len(calls) or any(
        name == args_name and not opname.startswith("LOAD") for opname, name in uses
    )
    return _InnerCall(
        calls[0].leading_count,
        may_change_arguments or any(call.may_supply_others for call in calls),
    )


def _format_instruction(instruction: dis.Instruction) -> str:
    is_variable = instruction.opname.startswith(("LOAD_FAST", "LOAD_DEREF"))
    return f"{'LOAD' if is_variable else instruction.opname} {instruction.argval}"


def _get_position(instruction: dis.Instruction) -> object:
    positions = instruction.positions
    return positions and (positions.lineno, positions.col_offset)
