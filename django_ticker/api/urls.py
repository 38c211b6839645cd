from django.urls import path
from rest_framework.routers import SimpleRouter

from django_ticker.api import operations, schema, tickers

app_name = "django_ticker"

router = SimpleRouter()
router.register("time-tickers", tickers.TimeTickerViewSet, "time-ticker")
router.register("cron-tickers", tickers.CronTickerViewSet, "cron-ticker")
router.register("occurrences", tickers.OccurrenceViewSet, "occurrence")
router.register("functions", operations.FunctionViewSet, "function")
router.register("workers", operations.WorkerViewSet, "worker")
router.register("gates", operations.GateViewSet, "gate")

_singletons = {"stats": operations.StatsViewSet, "health": operations.HealthViewSet}
if schema.IS_AVAILABLE:
    _singletons["schema"] = operations.SchemaViewSet

urlpatterns = router.urls + [
    path(f"{name}/", viewset.as_view({"get": "retrieve"}, basename=name), name=name)
    for name, viewset in _singletons.items()
]
