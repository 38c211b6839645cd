"""Indexes that hold only the rows they serve, so that a plain job updates few of them."""

from typing import Any

from django.core.checks import CheckMessage
from django.db import models

from django_ticker import compat


class PartialIndex(models.Index):
    """On MySQL, which has no partial indexes, a full index prefixed by the condition's columns."""

    def create_sql(self, model: Any, schema_editor: Any, using: str = "", **kwargs: Any) -> Any:
        if schema_editor.connection.features.supports_partial_indexes:
            return super().create_sql(model, schema_editor, using, **kwargs)
        terms = self.condition.children if self.condition else ()
        prefix = [term[0] for term in terms if isinstance(term, tuple) and "__" not in term[0]]
        full_index = models.Index(fields=[*prefix, *self.fields], name=self.name)
        return full_index.create_sql(model, schema_editor, using, **kwargs)

    def check(self, model: Any, connection: Any) -> list[CheckMessage]:
        return [each for each in super().check(model, connection) if each.id != "models.W037"]


class SparseUnique(models.UniqueConstraint):
    """The condition only excludes nulls, which never conflict, so it is dropped on MySQL."""

    def _get_unconditional(self) -> models.UniqueConstraint:
        return models.UniqueConstraint(fields=self.fields, name=self.name)

    def create_sql(self, model: Any, schema_editor: Any) -> Any:
        if schema_editor.connection.features.supports_partial_indexes:
            return super().create_sql(model, schema_editor)
        statement: Any = self._get_unconditional().create_sql(model, schema_editor)
        # Sort nulls last, so that a new job with no key avoids the gap locks of a duplicate insert.
        compat.make_first_column_descending(statement)
        return statement

    def remove_sql(self, model: Any, schema_editor: Any) -> Any:
        if schema_editor.connection.features.supports_partial_indexes:
            return super().remove_sql(model, schema_editor)
        return self._get_unconditional().remove_sql(model, schema_editor)

    def constraint_sql(self, model: Any, schema_editor: Any) -> Any:
        if schema_editor.connection.features.supports_partial_indexes:
            return super().constraint_sql(model, schema_editor)
        schema_editor.deferred_sql.append(self.create_sql(model, schema_editor))
        return None

    def check(self, model: Any, connection: Any) -> list[CheckMessage]:
        return [each for each in super().check(model, connection) if each.id != "models.W036"]


def build_index(name: str, *fields: str, **condition: object) -> PartialIndex:
    """Index the rows that match `condition`, by default those whose first field is not null."""
    lookups = condition or {f"{fields[0]}__isnull": False}
    return PartialIndex(fields=fields, condition=models.Q(**lookups), name=name)


def build_unique(name: str, *fields: str) -> SparseUnique:
    condition = models.Q(**{f"{fields[0]}__isnull": False})
    return SparseUnique(fields=fields, condition=condition, name=name)
