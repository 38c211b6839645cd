"""Viewsets for workers, functions, gates, statistics, health and the schema."""

from datetime import timedelta

from rest_framework import mixins
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from django_ticker import clock
from django_ticker.api import schema, serializers
from django_ticker.api.base import TickerViewSet
from django_ticker.exceptions import InvalidStateError, attach_field_error
from django_ticker.jobs.limits import set_gate_paused
from django_ticker.models import CronOccurrence, CronTicker, Gate, TimeTicker, Worker
from django_ticker.monitoring import statistics
from django_ticker.monitoring.access import Access
from django_ticker.monitoring.functions import describe_function, resolve_function_name
from django_ticker.monitoring.health import check_health
from django_ticker.operations import describe_rejection
from django_ticker.options import read_option
from django_ticker.registry import registry
from django_ticker.validators import build_choice_parser


class WorkerViewSet(mixins.ListModelMixin, mixins.RetrieveModelMixin, TickerViewSet):
    queryset, serializer_class = Worker.objects.all(), serializers.TickerWorkerSerializer
    filter_backends = []


class SummaryViewSet(TickerViewSet):
    permission_models = [TimeTicker, CronTicker, CronOccurrence, Worker]
    filter_backends, pagination_class = [], None


class FunctionViewSet(SummaryViewSet):
    permission_models = [TimeTicker, CronTicker]
    serializer_class = serializers.TickerFunctionInfoSerializer

    def list(self, request: Request) -> Response:
        """The functions that can be scheduled."""
        names = statistics.get_function_names()
        return Response([describe_function(registry.functions[name]) for name in names])


class StatsViewSet(SummaryViewSet):
    serializer_class = serializers.TickerStatsSerializer

    def retrieve(self, request: Request) -> Response:
        """Counts by status, the backlog, and the last hour's outcomes."""
        now, access = clock.now(), Access.from_user(request.user)
        summary = {
            "counts": statistics.count_jobs_by_status(access),
            "workers": len(statistics.get_live_workers(now)),
            "backlog": statistics.get_backlog(access),
            "last_hour": statistics.get_activity(now, timedelta(minutes=5), 12, access),
        }
        return self.build_response(summary)


class HealthViewSet(SummaryViewSet):
    @schema.annotate_view(responses=serializers.TickerHealthSerializer)
    def retrieve(self, request: Request) -> Response:
        """503 when no worker is alive, a backlog is too old or a cron is overdue."""
        report = check_health(access=Access.from_user(request.user))
        return Response(report.as_json(), 200 if report.ok else 503)


class SchemaViewSet(SummaryViewSet):
    @schema.annotate_view(exclude=True)
    def retrieve(self, request: Request) -> Response:
        return Response(schema.generate_schema(request.path.removesuffix("schema/")))


class GateViewSet(SummaryViewSet):
    permission_models, serializer_class = [Gate], serializers.TickerGateSerializer

    def list(self, request: Request) -> Response:
        """The queues and functions that are paused."""
        gates = sorted(statistics.get_paused_gates())
        return Response([{"scope": scope, "name": name} for scope, name in gates])

    @action(["post"], False)
    def pause(self, request: Request) -> Response:
        return self._set_paused(is_paused=True)

    @action(["post"], False)
    def resume(self, request: Request) -> Response:
        return self._set_paused(is_paused=False)

    def _set_paused(self, is_paused: bool) -> Response:
        values = self.parse_body()
        with attach_field_error("scope"):
            scope = build_choice_parser(Gate.Scope)(values["scope"])
        name = read_option("name", values["name"])
        if scope == Gate.Scope.FUNCTION:
            with attach_field_error("name"):
                name = resolve_function_name(name)
        if not set_gate_paused(scope, name, is_paused):
            raise InvalidStateError(describe_rejection(self.action, ""))
        return Response({"scope": scope, "name": name})
