"""The peers that are backends of `django.tasks`."""

import os

from django.apps import apps
from django.db import transaction

from benchmarks.base import run_workload
from benchmarks.django_base import DjangoBenchmark


class TasksBackend(DjangoBenchmark):
    def __init__(self):
        super().__init__()
        ox_command, tasks_db_command = (
            ["-m", "django", "ox_worker"],
            ["-m", "django", "db_worker", "--no-startup-delay"],
        )
        if os.environ["BENCH_APP"] == "django_ox":
            self.model = apps.get_model("django_ox", "OxTask")
            self.configurations = [
                [[*ox_command, "--concurrency", threads, "--processes", "2"]] for threads in "148"
            ]
        else:
            self.model = apps.get_model("django_tasks_database", "DBTaskResult")
            self.configurations = [[tasks_db_command] * workers for workers in (2, 4)]

    def enqueue(self, kind, n, delay=0):
        from benchmarks.project import tasks

        getattr(tasks, kind).enqueue(n)

    def enqueue_many(self, kind, numbers):
        with transaction.atomic():
            super().enqueue_many(kind, numbers)

    def has_unfinished_jobs(self):
        return self.model.objects.filter(status__in=["READY", "RUNNING"]).exists()


if __name__ == "__main__":
    run_workload(TasksBackend)
