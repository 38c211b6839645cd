"""Viewsets for time tickers, occurrences and cron tickers."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from rest_framework import exceptions, fields, mixins
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from django_ticker import clock, operations
from django_ticker.api import filters, parsing, serializers
from django_ticker.api.base import TickerViewSet
from django_ticker.api.schema import annotate_view
from django_ticker.api.serializers import TickerCronSerializer, TickerJobSerializer
from django_ticker.choices import OnConflict
from django_ticker.db.transactions import iter_batches
from django_ticker.exceptions import attach_field_error
from django_ticker.jobs.actions import cancel_by_key
from django_ticker.jobs.retention import find_undeletable_ids
from django_ticker.models import CronOccurrence, CronTicker, TimeTicker
from django_ticker.monitoring.access import Access
from django_ticker.monitoring.diagnostics import explain_ticker
from django_ticker.monitoring.functions import resolve_function_name
from django_ticker.monitoring.preview import preview_schedule
from django_ticker.options import read_option
from django_ticker.scheduling.reconciliation import add_declared_crons
from django_ticker.validators import to_boolean, to_uuid
from django_ticker.workflows.builder import enqueue_chains

UNPAGINATED: dict[str, Any] = {"pagination_class": None, "filter_backends": []}


def _build_ticker_action(name: str) -> Any:
    def perform_action(self: TickerViewSet, request: Request, pk: str) -> Response:
        operations.perform_action_or_raise(name, ticker := self.get_object())
        return self.build_response(ticker)

    perform_action.__name__ = name
    route = action(["post"], True, name.replace("_", "-"))
    return annotate_view(request=None)(route(perform_action))


def _build_batch_actions(create_class: Any, response_class: Any) -> Any:
    """Return the `POST` and `PATCH` handlers of `batch/` for these serializer classes."""
    edit_name = response_class.__name__.replace("Serializer", "EditSerializer")
    edit_class = type(edit_name, (response_class,), {"id": fields.UUIDField()})  # `id` is writable.

    @annotate_view(request=create_class(many=True), responses={201: response_class(many=True)})
    @action(["post"], False, **UNPAGINATED)
    def batch(self: WritableViewSet, request: Request) -> Response:
        """Add all of these, or none."""
        return self.build_response(self.create_tickers(parsing.validate_batch(request.data)), 201)

    @annotate_view(request=edit_class(many=True), responses=response_class(many=True))
    @batch.mapping.patch
    def batch_update(self: WritableViewSet, request: Request) -> Response:
        """Change all of these, or none."""
        bodies = parsing.validate_batch(request.data)
        changes = parsing.parse_items(bodies, partial(_parse_change, edit_class))
        stored: dict[Any, Any] = {}
        for ids in iter_batches(change["id"] for change in changes):
            stored |= self.queryset.model.objects.in_bulk(ids)
        tickers = [stored.get(change["id"]) or self.queryset.model() for change in changes]
        for ticker, change in zip(tickers, changes, strict=True):
            vars(ticker).update(change)
        return self.build_response(operations.update_tickers(self.queryset.model, tickers))

    return batch, batch_update


def _parse_change(serializer_class: Any, body: object) -> dict[str, Any]:
    values = parsing.parse_object(serializer_class, body, partial=True)
    with attach_field_error("id"):
        return values | {"id": to_uuid(values.get("id"))}


class ReadableViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, TickerViewSet):
    @annotate_view(responses=serializers.TickerFindingSerializer(many=True))
    @action(["get"], True, **UNPAGINATED)
    def why(self, request: Request, pk: str) -> Response:
        """Why it has not run, or ran late."""
        findings = explain_ticker(self.get_object(), Access.from_user(request.user))
        return Response([finding._asdict() for finding in findings])


class WritableViewSet(ReadableViewSet):
    def create_tickers(self, bodies: Sequence[object]) -> Sequence[Any]:
        raise NotImplementedError

    def create(self, request: Request) -> Response:
        with operations.omit_item_index():
            return self.build_response(self.create_tickers([request.data])[0], 201)

    def update(self, request: Request, pk: str, *, partial: bool = False) -> Response:
        ticker = self.get_object()
        vars(ticker).update(self.parse_body(partial=partial))
        with operations.omit_item_index():
            return self.build_response(operations.update_tickers(self.queryset.model, [ticker])[0])

    def partial_update(self, request: Request, pk: str) -> Response:
        return self.update(request, pk, partial=True)

    def destroy(self, request: Request, pk: str) -> Response:
        self._delete_tickers([self.get_object().pk])
        return Response(status=204)

    @annotate_view(responses=serializers.TickerCountSerializer)
    @action(["post"], False, "batch-delete", serializer_class=serializers.TickerIdsSerializer)
    def batch_delete(self, request: Request) -> Response:
        """Delete all of these, or none."""
        values = self.parse_body()
        with attach_field_error("ids"):
            ids = list(map(to_uuid, parsing.validate_batch(values["ids"])))
        return Response({"count": self._delete_tickers(ids)})

    def _delete_tickers(self, ids: Any) -> int:
        if undeletable_ids := find_undeletable_ids(self.request.user, self.queryset.model, ids):
            raise exceptions.PermissionDenied(
                f"Deleting {min(undeletable_ids)} requires permission to delete its related rows."
            )
        return operations.delete_tickers(self.queryset.model, ids)


class JobViewSet(ReadableViewSet):
    serializer_class, filterset_class = TickerJobSerializer, filters.JobFilter

    cancel, retry, run_now = map(_build_ticker_action, ["cancel", "retry", "run_now"])

    @annotate_view(responses=serializers.TickerAttemptSerializer(many=True))
    @action(["get"], True, filter_backends=[], serializer_class=serializers.TickerAttemptSerializer)
    def attempts(self, request: Request, pk: str) -> Response:
        """The attempts that failed, were interrupted or logged something."""
        page = self.paginate_queryset(self.get_object().attempt_logs.all())
        return self.get_paginated_response(self.get_serializer(page, many=True).data)


class OccurrenceViewSet(JobViewSet):
    queryset = CronOccurrence.objects.all()


class TimeTickerViewSet(JobViewSet, WritableViewSet):
    queryset = TimeTicker.objects.all()

    batch, batch_update = _build_batch_actions(
        serializers.NewTickerJobSerializer, TickerJobSerializer
    )

    def create_tickers(self, bodies: Sequence[object]) -> Sequence[Any]:
        chains = parsing.parse_items(bodies, parsing.parse_chain)
        is_replacing = any(chain.on_conflict == OnConflict.REPLACE for chain in chains)
        if is_replacing and not self.request.user.has_perm("django_ticker.change_timeticker"):
            raise exceptions.PermissionDenied("on_conflict=replace requires the change permission.")
        return enqueue_chains(chains)

    @annotate_view(request=serializers.NewTickerJobSerializer, responses={201: TickerJobSerializer})
    def create(self, request: Request) -> Response:
        """Enqueue a job, or a chain. If its key is taken, the response is the job that holds it."""
        return super().create(request)

    @annotate_view(responses=serializers.TickerCountSerializer)
    @action(["post"], False, "cancel-by-key", serializer_class=serializers.TickerKeySerializer)
    def cancel_by_key(self, request: Request) -> Response:
        """Cancel every unfinished job of a function that has this key."""
        values = self.parse_body()
        with attach_field_error("function"):
            function = resolve_function_name(read_option("function", values["function"]))
        key = read_option("key", values["key"])
        return Response({"count": cancel_by_key(function, key or "", clock.now())})


class CronTickerViewSet(WritableViewSet):
    queryset = CronTicker.objects.all()
    serializer_class, filterset_class = TickerCronSerializer, filters.CronFilter

    batch, batch_update = _build_batch_actions(TickerCronSerializer, TickerCronSerializer)
    pause, resume, reset_to_code = map(_build_ticker_action, ["pause", "resume", "reset_to_code"])

    def list(self, request: Request, *args: Any, **kwargs: Any) -> Response:
        add_declared_crons()
        return super().list(request, *args, **kwargs)

    def create_tickers(self, bodies: Sequence[object]) -> Sequence[Any]:
        crons = parsing.parse_items(
            bodies, lambda body: CronTicker(**parsing.parse_object(TickerCronSerializer, body))
        )
        return operations.add_tickers(CronTicker, crons)

    @annotate_view(request=None, responses={201: TickerJobSerializer})
    @action(["post"], True, "run-now", serializer_class=TickerJobSerializer)
    def run_now(self, request: Request, pk: str) -> Response:
        """Store an extra occurrence for the current time."""
        return self.build_response(operations.run_cron_or_raise(self.get_object()), 201)

    @annotate_view(
        request=serializers.TickerBackfillSerializer,
        responses={201: TickerJobSerializer(many=True)},
    )
    @action(["post"], True, serializer_class=TickerJobSerializer, **UNPAGINATED)
    def backfill(self, request: Request, pk: str) -> Response:
        """Run the slots of a past period that have not run."""
        cron = self.get_object()
        values = parsing.parse_object(serializers.TickerBackfillSerializer, request.data)
        with attach_field_error("force"):
            force = to_boolean(values.get("force", False))
        return self.build_response(cron.backfill(values["start"], values["end"], force=force), 201)

    @annotate_view(responses=serializers.TickerPreviewSerializer)
    @action(["post"], False, serializer_class=serializers.TickerScheduleSerializer)
    def preview(self, request: Request) -> Response:
        """A schedule's description, and its next five runs. Nothing is stored."""
        return Response(preview_schedule(**self.parse_body()))
