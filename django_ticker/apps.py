"""Loads the declarations at startup, and stores the declared crons after `migrate`."""

from contextlib import suppress
from typing import Any

from django.apps import AppConfig
from django.conf import settings
from django.db import connections, router
from django.db.models.signals import post_migrate
from django.utils.module_loading import import_string
from django.utils.translation import gettext_lazy as _


class TickerConfig(AppConfig):
    name = "django_ticker"
    verbose_name = _("Ticker")

    def ready(self) -> None:
        # These import the models, which load after this module.
        from django_ticker import checks  # noqa: F401
        from django_ticker.db import apply_database_defaults
        from django_ticker.fixture_loading import connect_fixture_receivers
        from django_ticker.registry import registry

        apply_database_defaults()
        connect_fixture_receivers()
        registry.discover()
        for params in settings.TASKS.values():
            backend = None
            with suppress(ImportError, KeyError):  # Django reports an invalid backend itself.
                backend = import_string(params["BACKEND"])
            if install := getattr(backend, "install_ticker", None):
                install()
        post_migrate.connect(self.store_declared_crons, sender=self)

    def store_declared_crons(self, using: str, **kwargs: Any) -> None:
        from django_ticker import clock
        from django_ticker.db.schema import is_migrated
        from django_ticker.models.base import get_database_alias
        from django_ticker.scheduling.reconciliation import reconcile_crons

        is_target = using == get_database_alias() and router.allow_migrate(using, self.label)
        if is_target and is_migrated(connections[using]):
            reconcile_crons(clock.now())
