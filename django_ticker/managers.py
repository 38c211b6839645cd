"""`time_tickers` and `cron_tickers`: add, update and delete tickers, returning a `TickerResult`."""

import logging
from collections.abc import Callable, Coroutine, Iterable, Mapping
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, cast
from uuid import UUID

from asgiref.sync import sync_to_async

from django_ticker import operations
from django_ticker.db.transactions import atomic
from django_ticker.exceptions import TickerValidationError
from django_ticker.models import CronTicker, Job, TimeTicker
from django_ticker.text import to_single_line
from django_ticker.workflows.builder import Chain, enqueue_chains

logger = logging.getLogger("django_ticker")


@dataclass(frozen=True, slots=True)
class TickerResult[T]:
    """A manager's result: the `value` if `ok`, else the `exception`. A failed result is falsy."""

    value: T | None = None
    exception: TickerValidationError | None = None

    def __bool__(self) -> bool:
        return self.ok

    @property
    def ok(self) -> bool:
        return self.exception is None

    def unwrap(self) -> T:
        """Return `value`, or raise `exception` if the operation failed."""
        if self.exception is not None:
            raise self.exception
        return cast(T, self.value)


def _wrap_result[**P, T](method: Callable[P, T]) -> Callable[P, TickerResult[T]]:
    @wraps(method)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> TickerResult[T]:
        try:
            return TickerResult(method(*args, **kwargs))
        except TickerValidationError as error:
            manager, message = args[0], to_single_line(str(error))
            logger.warning("%s.%s() failed: %s", manager, method.__name__, message)
            return TickerResult(exception=error)

    return wrapper


def build_async_method[**P, T](method: Callable[P, T]) -> Callable[P, Coroutine[Any, Any, T]]:
    @wraps(method)  # Copies `alters_data` too.
    async def wrapper(self: object, /, *args: Any, **kwargs: Any) -> Any:
        return await sync_to_async(partial(getattr(self, method.__name__), *args, **kwargs))()

    wrapper.__name__ = f"a{method.__name__}"
    wrapper.__doc__ = f"Async version of `{method.__name__}`."
    return wrapper  # type: ignore[return-value]


class Manager[M: (TimeTicker, CronTicker), New]:
    """Each method is atomic. Invalid input is logged and returned as a failed `TickerResult`."""

    name: str
    model: type[M]
    accepted_type: type[Job | CronTicker]

    def __repr__(self) -> str:
        return self.name

    @_wrap_result
    def add(self, ticker: New) -> M:
        """Store `ticker`: an unsaved instance or a chain. The value is the stored instance."""
        with operations.omit_item_index():
            return self._add_all([ticker])[0]

    @_wrap_result
    def add_batch(self, tickers: Iterable[New] | None) -> list[M]:
        """Store all of `tickers`. The value is the stored instances, in the same order."""
        return self._add_all(_to_list(tickers))

    @_wrap_result
    def update(self, ticker: M) -> M:
        """Save the changes to `ticker`, which is the value. Fails for a running or finished job."""
        with operations.omit_item_index():
            return self._update_all([ticker])[0]

    @_wrap_result
    def update_batch(self, tickers: Iterable[M] | None) -> list[M]:
        """Save the changes to all of `tickers`. The value is the updated instances."""
        return self._update_all(_to_list(tickers))

    @_wrap_result
    def delete(self, ticker: M | UUID | str) -> int:
        """Delete `ticker` (an instance or id) unless it is running. The value is the count."""
        return self._delete_all([ticker])

    @_wrap_result
    def delete_batch(self, tickers: Iterable[M | UUID | str] | None) -> int:
        """Delete all of `tickers`, which are instances or ids. The value is the count."""
        return self._delete_all(_to_list(tickers))

    aadd = build_async_method(add)
    aadd_batch = build_async_method(add_batch)
    aupdate = build_async_method(update)
    aupdate_batch = build_async_method(update_batch)
    adelete = build_async_method(delete)
    adelete_batch = build_async_method(delete_batch)

    def _add_all(self, tickers: list[Any]) -> list[M]:
        return operations.add_tickers(self.model, self._validate_types(tickers))

    def _update_all(self, tickers: list[Any]) -> list[M]:
        return operations.update_tickers(self.model, self._validate_types(tickers))

    def _delete_all(self, tickers: list[Any]) -> int:
        ids = [each.pk if isinstance(each, self.accepted_type) else each for each in tickers]
        return operations.delete_tickers(self.model, ids)

    def _validate_types(self, tickers: list[Any]) -> list[Any]:
        for ticker in tickers:
            if not isinstance(ticker, self.accepted_type):
                expected, actual = self.model.__name__, type(ticker).__name__
                raise TickerValidationError(f"Expected a {expected}, got {actual}.")
        return tickers


def _to_list(batch: object) -> list[Any]:
    if isinstance(batch, str | Mapping) or not isinstance(batch, Iterable | None):
        raise TickerValidationError(f"A batch must be a list, got {type(batch).__name__}.")
    return [] if batch is None else list(batch)


class TimeTickerManager(Manager[TimeTicker, Job | Chain]):
    name, model, accepted_type = "time_tickers", TimeTicker, Job

    def _add_all(self, tickers: list[Any]) -> list[TimeTicker]:
        chains = [each for each in tickers if isinstance(each, Chain)]
        if not chains:
            return super()._add_all(tickers)
        job_indexes = [index for index, each in enumerate(tickers) if not isinstance(each, Chain)]
        try:
            with atomic():
                roots = iter(enqueue_chains(chains))
                jobs = iter(super()._add_all([tickers[index] for index in job_indexes]))
        except operations.BatchItemError as error:
            raise operations.BatchItemError(job_indexes[error.index], error.cause) from None
        return [next(roots if isinstance(each, Chain) else jobs) for each in tickers]


class CronTickerManager(Manager[CronTicker, CronTicker]):
    name, model, accepted_type = "cron_tickers", CronTicker, CronTicker

    @_wrap_result
    def ensure(self, ticker: CronTicker) -> CronTicker:
        """Store `ticker` unless a cron has its name. The value is the stored cron either way."""
        return operations.ensure_cron(self._validate_types([ticker])[0])

    aensure = build_async_method(ensure)


time_tickers = TimeTickerManager()
cron_tickers = CronTickerManager()
