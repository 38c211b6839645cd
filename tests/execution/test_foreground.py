"""`ticker run --here`, stopped by SIGINT or by a cancel request."""

import signal
import subprocess
import sys

import pytest

from django_ticker import Status
from django_ticker.models import Job, Worker
from tests.support import event_log
from tests.support.waiting import wait_until
from tests.support.workers import build_environment


@pytest.mark.parametrize("stop_method", ["ctrl-c", "cancel"])
def test_a_stopped_job_is_cancelled(transactional_db, tmp_path, stop_method):
    arguments = ["ticker", "run", "gated", "--here", "--arguments", '{"checks_cancellation": true}']
    with subprocess.Popen(
        [sys.executable, "-m", "django", *arguments],
        env=build_environment(tmp_path),
        # A background test run ignores SIGINT, and the child would inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as command:
        try:
            wait_until(lambda: event_log.read_events("start"))
            if stop_method == "ctrl-c":
                command.send_signal(signal.SIGINT)
            else:
                Job.objects.get().cancel()
            assert command.wait(30) != 0
        finally:
            command.kill()

    assert Job.objects.get().status == Status.CANCELLED
    assert not Worker.objects.filter_alive().exists()
