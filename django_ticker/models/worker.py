"""Registered workers and their leases."""

from datetime import datetime
from typing import Any, ClassVar, Self
from uuid import uuid7

from django.db import models
from django.utils.translation import gettext
from django.utils.translation import gettext_lazy as _

from django_ticker import clock
from django_ticker.models.base import PrimaryQuerySet
from django_ticker.models.fields import DataField, InstantField


class WorkerQuerySet(PrimaryQuerySet["Worker"]):
    def filter_alive(self, now: datetime | None = None) -> Self:
        return self.filter(lease_ends_at__gt=now or clock.now())


class Worker(models.Model):
    """A running `manage.py runticker`. Its heartbeat extends `lease_ends_at`.

    When the lease expires, other workers rescue its jobs. `objects.filter_alive()` returns the
    workers whose lease has not expired.
    """

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    hostname = models.CharField(_("host"), max_length=255)
    pid = models.BigIntegerField(_("process id"))
    queues = DataField(_("queues"), default=list)  # Empty if it serves every queue.
    excluded_queues = DataField(_("excluded queues"), null=True)
    threads = models.IntegerField(_("threads"), default=0)
    processes = models.IntegerField(_("processes"), default=0)
    version = models.CharField(_("version"), max_length=40, db_default="0.1.0", default="")
    # Why it can't run jobs, or empty.
    error = models.TextField(_("error"), db_default="", default="")
    # The names that its code declares.
    functions = DataField(default=list)
    crons = DataField(default=list)
    started_at = InstantField(_("started"), default=clock.model_now)
    heartbeat_at = InstantField(_("last heartbeat"), default=clock.model_now)
    lease_ends_at = InstantField(_("lease ends"), default=clock.model_now)

    objects: ClassVar[Any] = WorkerQuerySet.as_manager()

    class Meta:
        verbose_name = _("worker")
        verbose_name_plural = _("workers")
        base_manager_name = "objects"
        default_permissions = ("view",)

    def __str__(self) -> str:
        return f"{self.hostname}:{self.pid}"

    @property
    def is_alive(self) -> bool:
        return clock.to_utc(self.lease_ends_at) > clock.now()

    def serves_queue(self, queue_name: str | None) -> bool:
        is_included = not self.queues or queue_name in self.queues
        return is_included and queue_name not in (self.excluded_queues or ())

    def describe_queues(self) -> str:
        if self.excluded_queues:
            return gettext("All queues but %s") % ", ".join(self.excluded_queues)
        return ", ".join(self.queues) or gettext("All queues")
