"""Computes slots from an expression and a time zone, without any database access."""

from django_ticker.cron.expression import Cron
from django_ticker.cron.frequency import Frequency

__all__ = ["Cron", "Frequency"]
