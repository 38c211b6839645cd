"""Validates a job's arguments against its function's signature, and encodes them by name."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, NoReturn, Unpack, get_origin

from django_ticker.exceptions import TickerValidationError, format_suggestion
from django_ticker.serialization import annotations
from django_ticker.serialization.annotations import EMPTY
from django_ticker.serialization.json_values import MAX_DEPTH, to_json_value
from django_ticker.serialization.wrappers import SUPPLIED, get_call_signature, get_parameters
from django_ticker.text import format_value

if TYPE_CHECKING:
    from django_ticker.serialization.typed import TypedCodec

_PLAIN_TYPES = (int, str, bool)  # Stored without a codec.
# Marks a keyword in `**kwargs` that has the name of `*args` or of a positional-only parameter.
_KEYWORD_PREFIX = "**"


class Parameter:
    def __init__(self, parameter: inspect.Parameter, namespace: dict[str, Any]) -> None:
        self.name = parameter.name
        self.kind = parameter.kind
        self.default = EMPTY if parameter.default is SUPPLIED else parameter.default
        self.is_variadic = self.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        self.is_required = parameter.default is EMPTY and not self.is_variadic
        self.annotation = annotations.resolve_annotation(parameter.annotation, namespace)
        self.unpacked_keywords = annotations.get_unpacked_keywords(self.annotation)
        if get_origin(self.annotation) is Unpack or getattr(self.annotation, "__unpacked__", False):
            self.annotation = EMPTY
        if self.kind is parameter.VAR_POSITIONAL:
            self.annotation = list[Any if self.annotation is EMPTY else self.annotation]  # type: ignore[misc]
        self._plain_type = self.annotation if self.annotation in _PLAIN_TYPES else None

    @cached_property
    def codec(self) -> TypedCodec | None:
        if self.annotation in (EMPTY, Any, object):
            return None
        from django_ticker.serialization.typed import build_codec  # pydantic is slow to import.

        return build_codec(self.annotation)

    @cached_property
    def is_secret(self) -> bool:
        return self.annotation is not EMPTY and annotations.contains_secret(self.annotation)

    def encode(self, value: object) -> object:
        return self.codec.encode(value) if self._is_codec_needed(value) and self.codec else value

    def decode(self, value: object) -> object:
        return self.codec.decode(value) if self._is_codec_needed(value) and self.codec else value

    def _is_codec_needed(self, value: object) -> bool:
        return type(value) is not self._plain_type and not (value is None and self.default is None)


def _format_secret_problem(name: object, error: TickerValidationError) -> str:
    """Omits the error's own text: a validator's message, or a dict key, may quote the value."""
    detail = f" ({error.code})" if getattr(error, "code", None) else ""
    return (
        f"parameter {format_value(name)} is invalid{detail}. Its type contains a secret, so the "
        "value is not shown. Arguments are stored as plain JSON: pass a value of the annotated "
        "type without secrets, and have the function look them up by id."
    )


class Signature:
    """`*args` is stored as a list under its name; `**kwargs` beside the named parameters."""

    def __init__(
        self,
        name: str,
        function: Callable[..., object],
        *,
        skip: int = 0,
        typed: bool = True,
        ignore_wrappers: bool = False,
    ) -> None:
        self.name = name
        declared, innermost, self.is_wrapped = get_call_signature(function)
        self._unwrapped: Signature | None = None
        if ignore_wrappers:
            declared = get_parameters(function)
        elif self.is_wrapped:
            self._unwrapped = Signature(
                name, function, skip=skip, typed=typed, ignore_wrappers=True
            )
        namespace = annotations.get_namespace(innermost)
        parameters = [
            Parameter(each if typed else each.replace(annotation=EMPTY), namespace)
            for each in declared
        ][skip:]
        kinds = inspect.Parameter
        by_kind = {each.kind: each for each in parameters}
        self._var_positional = by_kind.get(kinds.VAR_POSITIONAL)
        self.extra = by_kind.get(kinds.VAR_KEYWORD)  # The `**kwargs` parameter.
        self.parameters = {each.name: each for each in parameters if each is not self.extra}
        for key, hint in self.extra.unpacked_keywords.items() if self.extra else ():
            keyword = kinds("keyword", kinds.KEYWORD_ONLY, default=SUPPLIED, annotation=hint)
            if key not in self.parameters:
                self.parameters[key] = Parameter(keyword, namespace)
                self.parameters[key].name = key  # It need not be an identifier.
        self._positional = [each.name for each in parameters if each.kind < kinds.VAR_POSITIONAL]
        self._required = {each.name for each in parameters if each.is_required}
        # No keyword argument can fill these.
        unnamed_kinds = (kinds.POSITIONAL_ONLY, kinds.VAR_POSITIONAL)
        self._positional_only = {each.name for each in parameters if each.kind in unnamed_kinds}

    def bind(self, args: Sequence[object], kwargs: Mapping[str, object]) -> dict[str, object]:
        """Return a call's arguments by parameter name."""
        named = dict(zip(self._positional, args, strict=False))
        if len(args) > len(named):
            if self._var_positional is None:
                problem = f"expected at most {len(named)} positional arguments, got {len(args)}."
                self._raise_error(problem)
            named[self._var_positional.name] = list(args[len(named) :])
        for name, value in kwargs.items():
            if self._positional_only and name.lstrip("*") in self._positional_only:
                if self.extra is None:
                    self._raise_error(f"{name!r} cannot be a keyword argument. Pass by position.")
                name = _KEYWORD_PREFIX + name
            elif name in named:
                self._raise_error(f"{name!r} was passed twice, by position and by name.")
            named[name] = value
        return named

    def count_positional(self, args: Sequence[object]) -> int | None:
        """Return a job's `positional_count`, or None if the count cannot affect the call."""
        return min(len(args), len(self._positional)) if self.is_wrapped else None

    def unbind(self, named: Mapping[str, Any], positional: int) -> tuple[list[Any], dict[str, Any]]:
        """Invert `bind`, for a call that had `positional` positional arguments.

        The arguments may have been edited since, so Python's rules take precedence over the count.
        """
        kwargs = dict(named)
        variadic_args = kwargs.pop(self._var_positional.name, ()) if self._var_positional else ()
        min_count = len(self._positional) if variadic_args else 0
        for count, name in enumerate(self._positional, 1):
            if name in kwargs and name in self._positional_only:
                min_count = max(min_count, count)
        args: list[Any] = []
        for name in self._positional[: max(positional, min_count)]:
            if name not in kwargs and len(args) >= min_count:
                break
            args.append(kwargs.pop(name, self.parameters[name].default))
            if args[-1] is EMPTY:
                self._raise_error(f"the call needs a value for {name!r}.")
        if self._positional_only:
            kwargs = {self._unescape_keyword(name): value for name, value in kwargs.items()}
        return [*args, *variadic_args], kwargs

    def _unescape_keyword(self, name: str) -> str:
        is_escaped = name.lstrip("*") in self._positional_only
        return name.removeprefix(_KEYWORD_PREFIX) if is_escaped else name

    def encode(self, arguments: object) -> dict[str, Any]:
        """Return `arguments` as stored. Each may have its annotated type or its JSON form."""
        encoded = self._convert_arguments(arguments, Parameter.encode)
        try:
            stored: dict[str, Any] = to_json_value(encoded, depth=MAX_DEPTH + 1)
        except TickerValidationError as error:
            # If a single argument is the cause, this raises an error that names it.
            self._convert_arguments(encoded, lambda _, value: to_json_value(value))
            self._raise_error(f"the arguments are invalid. {error}")
        return stored

    def decode(
        self, stored: object, positional_count: int | None
    ) -> tuple[Sequence[object], dict[str, Any]]:
        """Return the `stored` arguments as the `args` and `kwargs` of a call."""
        if positional_count is None and (unwrapped := self._unwrapped) and isinstance(stored, dict):
            # Version 0.1.0 named arguments after the innermost function's parameters.
            hidden = unwrapped.parameters.keys() - self.parameters.keys()
            if unwrapped._positional_only and not hidden.isdisjoint(stored):
                return unwrapped.decode(stored, None)
        kwargs = self._convert_arguments(stored, Parameter.decode)
        if positional_count is None and self._positional_only:
            defaults = {name: self.parameters[name].default for name in self._positional}
            kwargs = {name: each for name, each in defaults.items() if each is not EMPTY} | kwargs
            positional_count = len(self._positional)
        if positional_count or self._positional_only:
            return self.unbind(kwargs, positional_count or 0)
        return (), kwargs

    def _convert_arguments(
        self, arguments: object, convert: Callable[[Parameter, object], object]
    ) -> dict[str, Any]:
        if not isinstance(arguments, (dict, Mapping)):
            self._raise_error(f"expected a dict of arguments, got {self.format_input(arguments)}.")
        converted = {}
        for name, value in arguments.items():
            parameter = self.parameters.get(name, self.extra)
            if parameter is None:
                hint = format_suggestion(str(name), self.parameters)
                self._raise_error(f"there is no parameter {format_value(name)}.{hint}")
            try:
                converted[name] = convert(parameter, value)
            except TickerValidationError as error:
                if parameter.is_secret:
                    self._raise_error(_format_secret_problem(name, error))
                self._raise_error(f"parameter {format_value(name)} is invalid. {error}")
        if not self._required <= converted.keys():
            missing = ", ".join(map(repr, sorted(self._required - converted.keys())))
            self._raise_error(f"the call needs a value for {missing}.")
        return converted

    def format_input(self, value: object) -> str:
        """Format `value` for an error message, omitting it if an argument may be a secret."""
        parameters = filter(None, (*self.parameters.values(), self.extra))
        has_secret = any(each.is_secret for each in parameters)
        return f"a {type(value).__name__}" if has_secret else format_value(value)

    def _raise_error(self, problem: str) -> NoReturn:
        raise TickerValidationError({"arguments": f"For {self.name}, {problem}"}) from None
