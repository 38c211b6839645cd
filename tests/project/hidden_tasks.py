"""A task in a module that nothing imports at start-up."""

from django.tasks import task


@task
def run_hidden_task():
    return "found"
