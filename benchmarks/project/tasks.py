from django.tasks import task

from benchmarks import counter
from benchmarks.project.models import read_and_write


@task
def sync(n):
    counter.record_start(n)


@task
def orm(n):
    counter.record_start(n)
    read_and_write(n)
