"""Jobs that leave sessions in their executor's pool."""

import time

from django_ticker import ticker_function
from tests.project.app.models import Note
from tests.support import event_log
from tests.support.sessions import set_marker
from tests.support.waiting import wait_until


@ticker_function("keep-session-until-gate")
def keep_session_until_gate(uses_raw_sql: bool = False):
    set_marker(7) if uses_raw_sql else Note.objects.count()
    event_log.write_event("start")
    wait_until(event_log.is_open)


@ticker_function("time-first-query")
def time_first_query():
    started = time.monotonic()
    Note.objects.count()
    return time.monotonic() - started
