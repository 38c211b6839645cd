"""`ticker run --here`: runs one job in this process, under a worker lease."""

import logging
import threading
from collections.abc import Callable
from functools import partial

from django import db

from django_ticker import clock
from django_ticker.choices import Result, Status
from django_ticker.conf import conf
from django_ticker.db.transactions import atomic, call_with_retries
from django_ticker.db.types import Claim
from django_ticker.execution.context import JobContext
from django_ticker.execution.inline import InlineRunner
from django_ticker.jobs.actions import process_cancel_requests
from django_ticker.jobs.leases import deregister_worker, renew_lease
from django_ticker.jobs.limits import claim_stored_job
from django_ticker.jobs.outcomes import Outcome, Report
from django_ticker.models import Job

logger = logging.getLogger("django_ticker")


def run_in_foreground(enqueue_job: Callable[[], Job]) -> Job:
    runner = ForegroundRunner()
    runner.worker.queues = [""]
    with atomic():  # Enqueue and claim in one transaction, so that no worker claims the job first.
        job = enqueue_job()
        if job.status != Status.READY:
            return job
        renew_lease(runner.worker, clock.now())
        claim = claim_stored_job(job, runner.worker)
    stop = threading.Event()
    heartbeat = threading.Thread(target=runner.run_heartbeat, args=(claim, stop), daemon=True)
    heartbeat.start()
    try:
        runner.run(claim)
    finally:
        stop.set()
        heartbeat.join()
        deregister_worker(runner.worker)
    job.refresh_from_db()
    return job


class ForegroundRunner(InlineRunner):
    def complete_attempt(self, context: JobContext, report: Report) -> None:
        outcome = Outcome(*report)
        if isinstance(self.error, KeyboardInterrupt):
            outcome = outcome._replace(result=Result.CANCELLED, failure=None)
        elif outcome.failure:  # A worker must not retry the job after the command has exited.
            outcome = outcome._replace(failure=outcome.failure._replace(is_final=True))
        call_with_retries(partial(super().complete_attempt, context, outcome))

    def run_heartbeat(self, claim: Claim, stop: threading.Event) -> None:
        while not stop.wait(min(0.5, conf.LEASE.total_seconds() / 6)):
            try:
                renew_lease(self.worker, clock.now())
                if claim.job_id in process_cancel_requests(self.worker, clock.now()):
                    self.set_cancelled_keys(frozenset([claim.key]))
            except db.Error as error:
                logger.warning("The lease could not be renewed: %s", error)
                db.connections.close_all()
        db.connections.close_all()
