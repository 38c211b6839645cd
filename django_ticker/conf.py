"""The project's `TICKER` setting, parsed into typed values."""

from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Any

from django.conf import settings
from django.core.signals import setting_changed
from django.dispatch import receiver

from django_ticker import validators
from django_ticker.choices import Catchup
from django_ticker.exceptions import TickerValidationError, format_suggestion
from django_ticker.validators import allow_empty, build_value_error, to_duration


class Setting[T]:
    """One key of `TICKER`. An invalid value raises on access, and never falls back to `default`."""

    def __init__(self, parse: validators.Parser[T], default: object = None) -> None:
        self.parse = parse
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: TickerSettings, owner: type) -> T:
        try:
            value = self.parse(_get_user_settings().get(self.name, self.default))
        except TickerValidationError as error:
            raise TickerValidationError(f'TICKER["{self.name}"]: {error}') from None
        vars(instance)[self.name] = value
        return value


def _get_user_settings() -> Mapping[str, object]:
    user_settings = getattr(settings, "TICKER", {})
    return user_settings if isinstance(user_settings, Mapping) else {}


def _to_dotted_paths(value: object) -> tuple[str, ...]:
    if not isinstance(value, list | tuple):
        raise build_value_error("a list of dotted paths", value)
    return tuple(map(validators.to_name, value))


def _to_lease(value: object) -> timedelta:
    if (lease := to_duration(value)) < timedelta(seconds=1):
        raise build_value_error("a duration of at least 1 second", value)
    return lease


class TickerSettings:
    TIME_ZONE = Setting(lambda value: validators.to_time_zone(value or settings.TIME_ZONE or "UTC"))
    MODULES = Setting(_to_dotted_paths, ())
    MIDDLEWARE = Setting(_to_dotted_paths, ())
    SEED_DECLARED_CRONS = Setting(validators.to_boolean, True)
    CATCHUP = Setting(validators.build_choice_parser(Catchup), Catchup.ONCE)
    MISSED_AFTER = Setting(allow_empty(validators.to_positive_duration))
    LEASE = Setting(_to_lease, 30)
    MAX_INTERRUPTIONS = Setting(validators.build_integer_parser(1, 10_000), 3)
    CANCEL_GRACE = Setting(to_duration, 10)
    KEEP_FINISHED = Setting(allow_empty(to_duration), timedelta(days=14))
    KEEP_FAILED = Setting(allow_empty(to_duration), timedelta(days=90))

    def find_problems(self) -> Iterator[str]:
        if not isinstance(value := getattr(settings, "TICKER", {}), Mapping):
            yield f'TICKER must be a dict such as {{"LEASE": 30}}, got {type(value).__name__}.'
        names = [name for name in vars(TickerSettings) if name.isupper()]
        for key in _get_user_settings():
            if key not in names:
                hint = format_suggestion(str(key), names) or f" Valid keys: {', '.join(names)}."
                yield f"TICKER has no setting {key!r}.{hint}"
        for name in names:
            try:
                getattr(self, name)
            except TickerValidationError as error:
                yield str(error)


conf = TickerSettings()


@receiver(setting_changed)
def _clear_cached_settings(*, setting: str, **kwargs: Any) -> None:
    if setting in {"TICKER", "TIME_ZONE"}:
        vars(conf).clear()
