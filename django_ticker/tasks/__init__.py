"""A `django.tasks` backend: `runticker` runs Django's own `@task`s as ordinary jobs."""

from django_ticker.tasks.backend import TickerBackend
from django_ticker.tasks.task import TickerTask

__all__ = ["TickerBackend", "TickerTask"]
