"""Writes what a `task_finished` receiver can read, in the workers that load this module."""

from django.tasks.signals import task_finished

from tests.support import event_log


def record_result(task_result, **kwargs):
    for result in (task_result, task_result.task.get_result(task_result.id)):
        task = result.task
        options = [task.priority, task.queue_name, task.run_after.timestamp()]
        event_log.write_event("task_finished", label=[result.status, result.return_value, *options])


def connect_receiver():
    task_finished.connect(record_result)
