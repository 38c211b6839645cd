"""The body of the production job, which django-ticker and Celery share."""

import logging

from benchmarks import counter
from benchmarks.project.models import account_exists

logger = logging.getLogger("benchmarks.jobs")


def log_line(n):
    logger.info("Processed order %d.", n)


def run_production_job(n):
    counter.record_start(n)
    has_account = account_exists(n)
    log_line(n)
    return {"order": n, "has_account": has_account}
