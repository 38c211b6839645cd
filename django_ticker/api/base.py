"""The base viewset. Of the project's DRF settings, only authentication and throttling apply."""

import json
import logging
from typing import IO, Any, ClassVar

from django.http import HttpRequest, HttpResponseBase
from django.utils.cache import add_never_cache_headers
from django_filters.rest_framework import DjangoFilterBackend
from rest_framework import exceptions, views
from rest_framework.negotiation import DefaultContentNegotiation
from rest_framework.parsers import BaseParser
from rest_framework.renderers import JSONRenderer
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.viewsets import GenericViewSet

from django_ticker.api import parsing, schema
from django_ticker.api.pagination import NewestFirstPagination
from django_ticker.api.permissions import StaffModelPermissions
from django_ticker.db.errors import is_transient
from django_ticker.exceptions import InvalidStateError, TickerValidationError
from django_ticker.operations import BatchItemError
from django_ticker.text import to_single_line

logger = logging.getLogger("django_ticker")

MAX_BODY_BYTES = 16 * 1024 * 1024


class PayloadTooLarge(exceptions.APIException):
    status_code = 413
    default_detail = "The request body must be at most 16 MiB. Split it into several requests."


class DatabaseUnavailable(exceptions.APIException):
    status_code = 503
    default_detail = "The database is unavailable or busy. Retry the request."


class LimitedJSONParser(BaseParser):
    media_type = "application/json"

    def parse(
        self, stream: IO[Any], media_type: str | None = None, parser_context: Any = None
    ) -> Any:
        if int(parser_context["request"].META.get("CONTENT_LENGTH") or 0) > MAX_BODY_BYTES:
            raise PayloadTooLarge
        try:
            return json.loads(stream.read(MAX_BODY_BYTES))
        except (ValueError, RecursionError) as error:
            raise exceptions.ParseError(f"The request body is not valid JSON: {error}") from None


class ASCIIJSONRenderer(JSONRenderer):
    ensure_ascii = True  # An error may quote a lone surrogate.


class TickerViewSet(GenericViewSet):  # type: ignore[type-arg]
    # A permission on any one of these models suffices. The default is the model of `queryset`.
    permission_models: ClassVar[list[Any]] = []
    queryset: Any = None

    permission_classes = [StaffModelPermissions]
    parser_classes = [LimitedJSONParser]
    renderer_classes = [ASCIIJSONRenderer]
    content_negotiation_class = DefaultContentNegotiation
    filter_backends = [DjangoFilterBackend]
    pagination_class: Any = NewestFirstPagination
    metadata_class = versioning_class = None
    lookup_value_regex = "[^/]+"  # So that any malformed id gets its 404 in JSON.
    if schema.IS_AVAILABLE:
        schema = schema.TickerAutoSchema()

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        # Handlers take only `pk`, but the project's URL prefix may capture a version too.
        self._url_kwargs = kwargs
        response = super().dispatch(request, **({"pk": kwargs["pk"]} if self.detail else {}))
        add_never_cache_headers(response)
        return response

    def initial(self, request: Request, *args: Any, **kwargs: Any) -> None:
        self.kwargs = self._url_kwargs  # The project's authentication and throttles may read them.
        super().initial(request, *args, **kwargs)

    def get_exception_handler(self) -> Any:
        return _handle_exception

    def filter_queryset(self, queryset: Any) -> Any:
        return queryset if self.detail else super().filter_queryset(queryset)

    def parse_body(self, *, partial: bool = False) -> dict[str, Any]:
        return parsing.parse_object(self.serializer_class, self.request.data, partial=partial)

    def build_response(self, data: Any, status: int = 200) -> Response:
        return Response(self.get_serializer(data, many=isinstance(data, list)).data, status)


def _handle_exception(error: Exception, context: dict[str, Any]) -> Response | None:
    if is_transient(error):
        logger.error("Transient database error in an API request: %s", to_single_line(str(error)))
        error = DatabaseUnavailable()
    if not isinstance(error, TickerValidationError):
        return views.exception_handler(error, context)
    views.set_rollback()
    cause, path = (error.cause, [error.index]) if isinstance(error, BatchItemError) else (error, [])
    if isinstance(cause, InvalidStateError):
        return Response({"detail": str(error)}, 409)
    return Response(parsing.get_errors_by_path(cause, *path), 400)
