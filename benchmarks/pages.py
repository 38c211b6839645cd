"""Response times of the admin, the API and the metrics on large tables, in milliseconds."""

import os
import resource
import time
from datetime import timedelta
from uuid import uuid7

from benchmarks.base import run_workload
from benchmarks.scale import Scale

JOBS, API = "/admin/django_ticker/timeticker/", "/api/ticker/"


class Pages(Scale):
    def __init__(self):
        os.environ["BENCH_WEB"] = "1"
        super().__init__()
        from django.contrib.auth.models import User
        from django.test import Client

        self.client = Client()
        self.client.force_login(User.objects.create_superuser("operator"))

    def fill_tables(self, jobs, crons):
        """Insert the rare rows first, because a newest-first list finds those last."""
        from django_ticker import clock, group
        from django_ticker.db import get_dialect

        self.fill_history(20, function="orm", queue_name="rare", description="A needle")
        self.fill_history(jobs // 100, "failed", reason="ValueError: No.")
        model, now = self.models.CronTicker, clock.now()
        new_crons = [
            model(function="noop", expression=f"{n % 60} {n % 24} * * *", name=f"cron-{n}")
            for n in range(crons)
        ]
        model.objects.bulk_create(new_crons, batch_size=1000)
        shared_fields = {
            "function": "noop",
            "arguments": {},
            "metadata": {},
            "origin": "slot",
            "status": "succeeded",
        }
        for day in range(jobs // 5 // crons):
            times = dict.fromkeys(
                ("created_at", "scheduled_for", "run_after", "started_at", "finished_at"),
                now - timedelta(days=day),
            )
            get_dialect().insert(
                self.models.Job,
                shared_fields | times,
                [{"id": uuid7(), "cron_ticker_id": cron.pk} for cron in new_crons],
            )
        self.fill_history(jobs * 73 // 100)
        self.fill_history(jobs * 5 // 100, "scheduled")
        root = group(map(self.tickers.sync.step, range(jobs // 100))).enqueue()
        self.analyze_tables()
        return root, new_crons[0]

    def time_pages(self, jobs, crons):
        root, cron = self.fill_tables(jobs, crons)
        index_url = "/admin/django_ticker/"
        filters = [
            f"status={each}"
            for each in ("ready", "scheduled", "waiting", "succeeded", "failed", "cancelled")
        ]
        filters += ["", "function=orm", "function=sync", "function=held"]
        urls = [
            index_url,
            *(
                f"{index_url}{name}/"
                for name in ("cronticker", "cronoccurrence", "worker", "gate", "timeticker/add")
            ),
            *(
                f"{JOBS}?{each}"
                for each in (
                    *filters,
                    "queue_name=rare",
                    "hours=1",
                    "hours=168",
                    "q=needle",
                    f"q={root.pk}",
                    "p=90",
                )
            ),
            f"{JOBS}{root.pk}/change/",
            f"{index_url}cronticker/{cron.pk}/change/",
            f"{index_url}cronticker/?q=cron-99",
            f"{index_url}cronoccurrence/?cron_ticker={cron.pk}",
            f"{index_url}cronoccurrence/?status=failed",
            *(
                f"{API}{name}/"
                for name in (
                    "cron-tickers",
                    "occurrences",
                    "functions",
                    "workers",
                    "stats",
                    "health",
                )
            ),
            *(
                f"{API}time-tickers/?{each}"
                for each in (
                    *filters,
                    "queue=rare",
                    "key=k",
                    "created_before=2020-01-01",
                    "finished_after=2020-01-01",
                    "due_after=2099-01-01",
                )
            ),
            f"{API}occurrences/?cron=cron-7",
            "/metrics/",
        ]
        return {
            url.replace(str(root.pk), "ID").replace(str(cron.pk), "ID"): self.time_page(url)
            for url in urls
        }

    def time_page(self, url):
        times = []
        for _ in range(3):
            started_at = time.perf_counter()
            assert self.client.get(url).status_code in (200, 503), url
            times.append(1000 * (time.perf_counter() - started_at))
        return sorted(times)[1]

    def measure_select_all(self, count):
        """Return the peak MiB before and after cancelling every job from the admin."""
        self.fill_history(count, "scheduled")
        self.client.get(JOBS)
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        self.client.post(
            JOBS, {"action": "cancel", "select_across": 1, "index": 0, "_selected_action": uuid7()}
        )
        assert self.models.Job.objects.filter(status="cancelled").count() == count
        return before / 1024, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    run_workload(Pages)
