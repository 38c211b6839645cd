"""OpenAPI schema generation. Without drf-spectacular, the decorators have no effect."""

from collections.abc import Callable
from importlib.metadata import version
from importlib.util import find_spec
from typing import Any

from django.urls import include, path

from django_ticker import compat

IS_AVAILABLE = find_spec("drf_spectacular") is not None
_ERROR_DESCRIPTIONS = {
    "400": "Invalid input, by field.",
    "401": "Not authenticated.",
    "403": "Permission denied.",
    "404": "Not found.",
    "409": "The request conflicts with the current state.",
    "413": "The body is too large.",
    "415": "The body is not JSON.",
    "503": "The database is unavailable or, at health/, a check failed.",
}

if IS_AVAILABLE:
    from drf_spectacular.generators import SchemaGenerator
    from drf_spectacular.openapi import AutoSchema
    from drf_spectacular.utils import extend_schema, extend_schema_field

    class TickerAutoSchema(compat.SchemaHooksMixin, AutoSchema):
        def get_tags(self) -> list[str]:
            return [self.view.basename]  # type: ignore[attr-defined]

        def get_field_keywords(self, field: Any) -> dict[str, Any]:
            # A pattern, since a named enum could clash with one of the project's own.
            choices = getattr(field, "values", None)
            return {"pattern": f"^({'|'.join(choices)})$"} if choices else {}

        def get_extra_responses(self) -> dict[str, Any]:
            body = {"content": {"application/json": {"schema": {"type": "object"}}}}
            return {
                code: body | {"description": text} for code, text in _ERROR_DESCRIPTIONS.items()
            }


def annotate_view[F](**options: Any) -> Callable[[F], F]:
    def decorate_view(view: Any) -> Any:
        view.schema = TickerAutoSchema  # Overrides the project's DEFAULT_SCHEMA_CLASS.
        return extend_schema(**options)(view)

    return decorate_view if IS_AVAILABLE else lambda view: view


def annotate_field[F](schema: Any) -> Callable[[F], F]:
    return extend_schema_field(schema) if IS_AVAILABLE else lambda field: field  # type: ignore[return-value]


def generate_schema(prefix: str) -> dict[str, Any]:
    """Return the schema of only this app's routes, mounted at `prefix`."""
    routes = [path(prefix.lstrip("/"), include("django_ticker.api.urls"))]
    generator = SchemaGenerator(patterns=routes)  # type: ignore[no-untyped-call]
    document: dict[str, Any] = generator.get_schema(public=True)  # type: ignore[no-untyped-call]
    return document | {"info": {"title": "django-ticker", "version": version("django-ticker")}}
