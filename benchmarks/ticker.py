"""django-ticker, on its defaults."""

from benchmarks.base import run_workload
from benchmarks.django_base import DjangoBenchmark

RUNTICKER = ["-m", "django", "runticker"]


class Ticker(DjangoBenchmark):
    configurations = ([RUNTICKER],)

    def __init__(self):
        super().__init__()
        from benchmarks.project import tickers
        from django_ticker import models

        self.tickers, self.models = tickers, models
        self.functions = {"sync": tickers.sync, "async": tickers.asynchronous, "orm": tickers.orm}

    def enqueue(self, kind, n, delay=0):
        function = self.functions[kind]
        (function.using(run_after=delay) if delay else function).enqueue(n)

    def enqueue_many(self, kind, numbers):
        self.functions[kind].enqueue_many([{"n": n} for n in numbers])

    def has_unfinished_jobs(self):
        return self.models.Job.objects.filter(status="running").exists()

    def check_outcomes(self):
        started = self.models.Job.objects.filter(started_at__isnull=False)
        job = started.exclude(status="succeeded").first()
        assert job is None, f"Expected the status succeeded, got {job.status}: {job.reason}"

    def add_crons(self, count, second):
        cron = self.models.CronTicker
        fields = {"function": "sync", "expression": f"{second} * * * * *"}
        cron.objects.bulk_create(cron(arguments={"n": n}, **fields) for n in range(count))


if __name__ == "__main__":
    run_workload(Ticker)
