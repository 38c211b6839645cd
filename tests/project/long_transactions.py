"""`atomic` jobs that hold SQLite's write lock."""

import time

from django.db import transaction

from django_ticker import ticker_function
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.waiting import wait_until


@ticker_function("hold-transaction", atomic=True)
def hold_transaction(seconds: float):
    Note.objects.create(text="job")
    event_log.write_event("start")
    time.sleep(seconds)


@ticker_function("wait-after-commit", atomic=True)
def wait_after_commit():
    transaction.on_commit(lambda: wait_until(event_log.is_open, timeout=120))
