"""The base classes of the ticker's models and querysets."""

import pickle
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self
from uuid import UUID, uuid7

from django.apps import apps
from django.core.exceptions import NON_FIELD_ERRORS, ValidationError
from django.db import connections, models, router
from django.utils.functional import SimpleLazyObject
from django.utils.translation import gettext_lazy as _

from django_ticker import compat
from django_ticker.exceptions import TickerValidationError, attach_field_error
from django_ticker.models.fields import DataField, NameField, SecondsField
from django_ticker.models.lookups import IdIn
from django_ticker.options import JOB_OPTIONS, read_option
from django_ticker.registry import FunctionSpec, registry
from django_ticker.serialization.json_values import MAX_DEPTH, to_json_value
from django_ticker.template_safety import alters_data
from django_ticker.validators import MAX_NAME_LENGTH, to_uuid

if TYPE_CHECKING:
    from django_ticker import operations as operations
else:
    # The models' only upward dependency. It is lazy because `operations` imports the models.
    operations = SimpleLazyObject(lambda: import_module("django_ticker.operations"))

_SCALAR_TYPES = frozenset({str, int, float, bool, type(None)})
_MUTABLE_TYPES = frozenset({dict, list})


def get_database_alias() -> str:
    return router.db_for_write(apps.get_registered_model("django_ticker", "job"))


class ValuesById(dict[UUID, Any]):
    """As a field's value in `update()`, gives each row a value of its own."""


class BulkOptions(NamedTuple):
    """The options of `bulk_create()`. `update_fields` is empty unless it is an upsert."""

    ignore_conflicts: bool = False
    update_fields: Sequence[str] = ()
    unique_fields: Collection[str] | None = None


class PrimaryQuerySet[M: models.Model](models.QuerySet[M]):
    """Never reads from a replica, whose lag would return stale jobs."""

    @property
    def db(self) -> str:
        return compat.get_explicit_alias(self) or get_database_alias()

    def lock_rows(self, *, skip: bool = False) -> Self:
        """Lock the rows until the transaction ends. With `skip`, omit rows locked by others."""
        no_key = connections[self.db].features.has_select_for_no_key_update
        return self.select_for_update(skip_locked=skip, no_key=no_key)

    def lock_ids(self, *, skip: bool = False, limit: int | None = None) -> list[Any]:
        """Lock up to `limit` rows as `lock_rows()` does, and return their ids."""
        return list(self.lock_rows(skip=skip).values_list("pk", flat=True)[:limit])

    def filter_ids(self, ids: Iterable[UUID | str | None], field: str = "pk") -> Self:
        return self.filter(IdIn(field, ids))

    @alters_data
    def update_unchecked(self, **values: Any) -> int:
        """Django's own `update()`, without validation or side effects. For internal use."""
        return models.QuerySet.update(self, **values)


class PrimaryModel(models.Model):
    objects: ClassVar[Any] = PrimaryQuerySet.as_manager()

    class Meta:
        abstract = True
        base_manager_name = "objects"
        default_permissions: ClassVar[Sequence[str]] = ()


class TickerQuerySet[M: Ticker](PrimaryQuerySet[M]):
    """Writes are validated as in `save()`. If one row is invalid, no row is changed."""

    def bulk_create(
        self,
        objs: Iterable[M],
        batch_size: int | None = None,
        ignore_conflicts: bool = False,
        update_conflicts: bool = False,
        update_fields: Collection[str] | None = None,
        unique_fields: Collection[str] | None = None,
    ) -> list[M]:
        if update_conflicts and (ignore_conflicts or not update_fields):
            raise ValueError(
                "update_conflicts=True requires update_fields and excludes ignore_conflicts, got "
                f"update_fields={update_fields!r} and ignore_conflicts={ignore_conflicts!r}."
            )
        updated = self.model.get_attnames(update_fields or ()) if update_conflicts else []
        tickers, options = list(objs), BulkOptions(ignore_conflicts, updated, unique_fields)
        with operations.get_writer(self.model).wrap_insert(tickers, options) as arguments:
            super().bulk_create(batch_size=batch_size, **arguments)
        return tickers

    def update(self, **kwargs: Any) -> int:
        return operations.get_writer(self.model).update_queryset(self, kwargs)

    def delete(self) -> tuple[int, dict[str, int]]:
        return operations.get_writer(self.model).delete_queryset(self)

    delete.queryset_only = True  # type: ignore[attr-defined]

    def bulk_update(
        self, objs: Iterable[M], fields: Iterable[str], batch_size: int | None = None
    ) -> int:
        # Values reach `update()` unchanged, since Django's casts would truncate an invalid one.
        tickers, fields = list(objs), list(fields)
        super().bulk_update([], fields, batch_size)  # Validates the parameters.
        names = self.model.get_attnames(fields)
        with attach_field_error("id"):
            by_id = {to_uuid(ticker.pk): ticker for ticker in reversed(tickers)}  # The first wins.
        values = {
            name: ValuesById({pk: getattr(ticker, name) for pk, ticker in by_id.items()})
            for name in names
        }
        row_count = self.filter_ids(by_id).update(**values)
        for ticker in tickers:
            ticker.snapshot_fields(names)
        return row_count


class Ticker(models.Model):
    """A call of a function, with the options that override the function's own."""

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    function = NameField(_("function"), max_length=MAX_NAME_LENGTH)
    arguments = DataField(_("arguments"), default=dict, blank=True)
    description = models.TextField(_("description"), blank=True, default="", db_default="")
    queue_name = NameField(_("queue"), max_length=MAX_NAME_LENGTH, null=True, blank=True)
    priority = models.SmallIntegerField(_("priority"), null=True, blank=True)
    retries = models.IntegerField(_("retries"), null=True, blank=True)
    retry_intervals = DataField(_("retry intervals"), null=True, blank=True)
    timeout = SecondsField(_("timeout"), null=True, blank=True)

    # The fields that users own and `read_option` reads.
    OPTIONS: ClassVar[tuple[str, ...]] = ("function", "description", *JOB_OPTIONS)
    # The fields that `loaded` records.
    TRACKED_FIELDS: ClassVar[frozenset[str]]

    # `save()` compares with these, to distinguish a user's change from a stale value.
    loaded: dict[str, Any] | None = None
    # The values that saves replaced in a transaction that has not committed, and may roll back.
    replaced: dict[str, Any] | None = None

    class Meta:
        abstract = True

    def save(self, **kwargs: Any) -> None:
        """Insert the ticker, or write only the fields that were changed since it was loaded.

        Raises `TickerValidationError` for an invalid value or a change to a read-only field.
        """
        operations.get_writer(type(self)).save_instance(self, super().save, kwargs)

    def delete(self, *args: Any, **kwargs: Any) -> tuple[int, dict[str, int]]:
        """Delete a job with its descendants, or a cron without its past occurrences.

        Raises `InvalidStateError` if the job or one of its descendants is running.
        """
        writer = operations.get_writer(type(self))
        return writer.delete_queryset(writer.model.objects.filter(pk=self.pk))

    @classmethod
    def from_db(cls, *args: Any, **kwargs: Any) -> Self:
        ticker = super().from_db(*args, **kwargs)
        ticker.snapshot_fields()
        return ticker

    def refresh_from_db(self, using: str | None = None, fields: Any = None, **kwargs: Any) -> None:  # type: ignore[override]
        super().refresh_from_db(using, fields, **kwargs)
        reloaded = [
            field.attname
            for field in self._meta.fields
            if fields is None or field.name in fields or field.attname in fields
        ]
        if reloaded:
            self.snapshot_fields(reloaded)
        if self.replaced:
            kept = self.replaced.keys() - reloaded
            self.replaced = {name: self.replaced[name] for name in kept}

    @alters_data
    def snapshot_fields(self, fields: Iterable[str] | None = None) -> None:
        values = vars(self)
        named = {name: values[name] for name in fields if name in values} if fields else values
        self.loaded = (self.loaded or {}) | self.take_snapshot(named)

    @classmethod
    def take_snapshot(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        """Copy the `TRACKED_FIELDS` values, so that a later mutation is detected."""
        return {
            name: copy_json_value(value) if type(value := values[name]) in _MUTABLE_TYPES else value
            for name in cls.TRACKED_FIELDS
            if name in values
        }

    @classmethod
    def get_attnames(cls, names: Iterable[str]) -> list[str]:
        """Convert field names to attribute names, such as `parent` to `parent_id`."""
        fields = cls._meta.fields
        attnames = {name: field.attname for field in fields for name in (field.name, field.attname)}
        try:
            return [attnames[name] for name in names]
        except KeyError as error:
            raise ValueError(f"{cls.__name__} has no field {error}. Omit it.") from None

    @property
    def spec(self) -> FunctionSpec | None:
        return registry.functions.get(self.function)

    @alters_data
    def normalize(self, *, require_function: bool = False) -> None:
        """Convert the fields to their stored form, or raise an error naming each invalid one."""
        # Without `require_function`, a job for a function that only newer code has is valid.
        errors: dict[str, list[str]] = {}
        for name in self.OPTIONS:
            with collect_errors(errors):
                setattr(self, name, read_option(name, getattr(self, name)))
        if "function" not in errors:
            with collect_errors(errors):
                self._normalize_call(require_function, check_retries="retries" not in errors)
        self._normalize_own_fields(errors)
        if errors:
            raise TickerValidationError(errors)

    def _normalize_own_fields(self, errors: dict[str, list[str]]) -> None:
        raise NotImplementedError

    def _normalize_call(self, require_function: bool, *, check_retries: bool) -> None:
        spec = registry.get_function_or_raise(self.function) if require_function else self.spec
        arguments = {} if self.arguments is None else self.arguments
        if spec is not None:
            self.arguments = spec.signature.encode(arguments)
            spec.check_retries(self.retries if check_retries else None)
            return
        with attach_field_error("arguments"):
            if not isinstance(arguments, dict):
                actual = type(arguments).__name__
                raise TickerValidationError(f"arguments must be a dict by name, got {actual}.")
            self.arguments = to_json_value(arguments, depth=MAX_DEPTH + 1)

    def clean_fields(self, exclude: Collection[str] | None = None) -> None:
        excluded = set(exclude or ())
        errors: dict[str, list[ValidationError]] = {}
        try:
            self.normalize(require_function="function" not in excluded)
        except TickerValidationError as error:
            # A form can't show an error on a field that it lacks or has already rejected.
            for name, field_errors in error.error_dict.items():
                if name not in excluded:
                    errors[name] = field_errors
                elif name == "arguments":
                    errors[NON_FIELD_ERRORS] = field_errors
        else:
            try:
                operations.get_writer(type(self)).validate_save(self)
            except TickerValidationError as error:
                for name, field_errors in error.update_error_dict({}).items():
                    errors[NON_FIELD_ERRORS if name in excluded else name] = field_errors
        try:
            super().clean_fields({*excluded, *errors, "arguments"})
        except ValidationError as error:
            error.update_error_dict(errors)
        if errors:
            raise TickerValidationError(errors)


def copy_json_value(value: Any) -> object:
    """Several times as fast as `deepcopy`, which matters for thousands of jobs or crons."""
    items = value.values() if type(value) is dict else value
    is_flat = not value or _SCALAR_TYPES.issuperset(map(type, items))
    return value.copy() if is_flat else pickle.loads(pickle.dumps(value))


@contextmanager
def collect_errors(errors: dict[str, list[str]]) -> Iterator[None]:
    """Add a validation error to `errors`, so that all invalid fields are reported together."""
    try:
        yield
    except TickerValidationError as error:
        errors.update(error.message_dict)
