"""Polling with a timeout, so that no test sleeps for a fixed time."""

import time

from django.core.exceptions import ObjectDoesNotExist


def wait_until(condition, timeout=30, interval=0.01):
    """Poll `condition`, and return its first truthy value."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if value := condition():
                return value
        except ObjectDoesNotExist:
            pass
        assert time.monotonic() < deadline, f"The condition was still false after {timeout} s."
        time.sleep(interval)


def wait_for_status(job, *statuses, timeout=30):
    """Wait until `job` has one of `statuses`. Fail at once if it finishes with another."""

    def has_status_or_is_finished():
        job.refresh_from_db()
        return job.status in statuses or job.is_finished

    wait_until(has_status_or_is_finished, timeout)
    assert job.status in statuses, f"{job.status}: {job.reason}"
    return job
