"""Cursor pagination."""

from typing import Any
from uuid import UUID

from rest_framework.pagination import BasePagination
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param

from django_ticker.exceptions import TickerValidationError, attach_field_error
from django_ticker.monitoring.pagination import NewestFirstQuery
from django_ticker.text import format_value
from django_ticker.validators import build_integer_parser

PAGE_SIZE, MAX_PAGE_SIZE = 100, 1000


class NewestFirstPagination(BasePagination):
    """The cursor is the id of the last row on the previous page."""

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> list[Any]:
        parameters = request.query_params
        with attach_field_error("limit"):
            limit = build_integer_parser(1, MAX_PAGE_SIZE)(parameters.get("limit") or PAGE_SIZE)
        try:
            cursor = UUID(text) if (text := parameters.get("cursor")) else None
        except ValueError:
            message = f"cursor must be the UUID from a page's `next`, got {format_value(text)}."
            raise TickerValidationError({"cursor": message}) from None
        ids = NewestFirstQuery(queryset, cursor).get_ids(limit + 1)
        url = request.build_absolute_uri()
        self.next = replace_query_param(url, "cursor", ids[limit - 1]) if len(ids) > limit else None
        return list(queryset.model._base_manager.filter(pk__in=ids[:limit]).order_by("-pk"))

    def get_paginated_response(self, data: Any) -> Response:
        return Response({"next": self.next, "results": data})

    def get_paginated_response_schema(self, schema: Any) -> dict[str, Any]:
        properties = {"next": {"type": "string", "nullable": True}, "results": schema}
        return {"type": "object", "required": ["next", "results"], "properties": properties}

    def get_schema_operation_parameters(self, view: Any) -> list[Any]:
        schemas = {
            "cursor": {"type": "string", "format": "uuid"},
            "limit": {"type": "integer", "minimum": 1, "maximum": MAX_PAGE_SIZE},
        }
        return [{"name": name, "in": "query", "schema": schema} for name, schema in schemas.items()]
