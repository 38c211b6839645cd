"""Tasks of `django.tasks`. Importing them needs the backend in the settings."""

import asyncio

from django.core.mail import send_mail
from django.tasks import task

from tests.project.app.models import Note
from tests.support import event_log
from tests.support.waiting import wait_until


@task
def add_numbers(a, b=0, *others):
    return a + b + sum(others)


@task(priority=2, queue_name="emails")
async def convert_to_upper(text: int):
    await asyncio.sleep(0)
    return text.upper()


@task(takes_context=True, retries=2, retry_intervals=[0])
def succeed_on_third_attempt(context):
    if context.attempt < 3:
        raise ValueError(context.attempt)
    return [context.task_result.id, len(context.task_result.errors)]


@task
def double_dictionary(key):
    return {key: key * 2}


@task(timeout=0.2)
def exceed_timeout():
    asyncio.run(asyncio.sleep(60))


@task
def send_notification(addresses, subject):
    return send_mail(subject, "", None, addresses)


@task
def wait_for_gate():
    wait_until(lambda: event_log.is_open("gate"))
    return 42


@task
def read_note(text):
    return Note.objects.get(text=text).pk


def run_undecorated():
    raise AssertionError("Only tasks may be run by path.")
