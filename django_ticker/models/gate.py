"""The state of pauses and rate limits."""

from uuid import uuid7

from django.db import models
from django.utils.translation import gettext_lazy as _

from django_ticker.models.base import PrimaryModel
from django_ticker.models.fields import InstantField, NameField
from django_ticker.validators import MAX_NAME_LENGTH


class Gate(PrimaryModel):
    """A pausable queue or function. Workers lock a function's row to enforce its limits."""

    class Scope(models.TextChoices):
        QUEUE = "queue", _("Queue")
        FUNCTION = "function", _("Function")

    id = models.UUIDField(primary_key=True, default=uuid7, editable=False)
    scope = models.CharField(_("kind"), max_length=8, choices=Scope)
    name = NameField(_("name"), max_length=MAX_NAME_LENGTH)
    is_paused = models.BooleanField(_("paused"), default=False)
    resumed_at = InstantField(null=True, editable=False)  # Lets `why` explain a late start.

    class Meta(PrimaryModel.Meta):
        verbose_name = _("queue or function")
        verbose_name_plural = _("queues and functions")
        default_permissions = ("view", "change")
        constraints = [models.UniqueConstraint(fields=["scope", "name"], name="ticker_gate_name")]

    def __str__(self) -> str:
        return f"{self.scope} {self.name}"


class RateToken(PrimaryModel):
    """One start of a function with a `rate`. It counts against the rate until it expires."""

    id = NameField(primary_key=True, max_length=48)  # The job's id and the claim number.
    function = NameField(max_length=MAX_NAME_LENGTH)
    limit_key = NameField(max_length=32)
    expires_at = InstantField(db_index=True)

    class Meta(PrimaryModel.Meta):
        indexes = [
            models.Index(fields=["function", "limit_key", "expires_at"], name="ticker_token_window")
        ]

    def __str__(self) -> str:
        return self.id
