from django_ticker.models.attempt import Attempt, CancelRequest, JobProgress
from django_ticker.models.cron_ticker import CronTicker
from django_ticker.models.gate import Gate, RateToken
from django_ticker.models.job import CronOccurrence, Job, TimeTicker
from django_ticker.models.worker import Worker

__all__ = [
    "Attempt",
    "CancelRequest",
    "CronOccurrence",
    "CronTicker",
    "Gate",
    "Job",
    "JobProgress",
    "RateToken",
    "TimeTicker",
    "Worker",
]
