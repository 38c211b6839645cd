"""The base class for the targets that use the Django project."""

import django
from django.apps import apps
from django.core.management import call_command

from benchmarks.base import Benchmark


class DjangoBenchmark(Benchmark):
    def __init__(self):
        django.setup()
        call_command("migrate", run_syncdb=True, verbosity=0)
        account = apps.get_model("project", "Account")
        account.objects.bulk_create([account() for _ in range(1000)])
