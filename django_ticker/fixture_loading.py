"""Receivers that set the fields that `loaddata` skips and no worker could set later."""

from typing import Any

from django.db.models import ManyToOneRel, Q
from django.db.models.signals import post_save, pre_save

from django_ticker.choices import Kind, Status
from django_ticker.db.transactions import atomic
from django_ticker.jobs.uniqueness import acquire_fixture_key
from django_ticker.models import CronOccurrence, CronTicker, Gate, Job, TimeTicker
from django_ticker.models.base import get_database_alias


def connect_fixture_receivers() -> None:
    for model in (Job, TimeTicker, CronOccurrence):
        pre_save.connect(_acquire_key, sender=model)
        post_save.connect(_link_returned_work, sender=model)
    pre_save.connect(_prepare_cron, sender=CronTicker)
    pre_save.connect(_reuse_gate_id, sender=Gate)


def _acquire_key(instance: Job, raw: bool, using: str, **kwargs: Any) -> None:
    if raw:
        acquire_fixture_key(instance, check_holder=using == get_database_alias())


def _prepare_cron(instance: CronTicker, raw: bool, using: str, **kwargs: Any) -> None:
    if raw:
        instance.name = instance.name or instance.generated_name
    if not raw or using != get_database_alias():
        return
    # `migrate` and `flush` store each declared cron under a new id. Keep the fixture's row.
    duplicate = CronTicker.objects.filter(name=instance.name, is_declared=True)
    with atomic():
        if stored := duplicate.exclude(pk=instance.pk).first():
            # The project's foreign keys move to the new id, so that the deletion doesn't cascade.
            for relation in CronTicker._meta.get_fields(include_hidden=True):
                if isinstance(relation, ManyToOneRel) and relation.related_model is not Job:
                    column = relation.field.attname
                    if relation.field.target_field.primary_key:
                        rows = relation.related_model._base_manager.using(using)
                        rows.filter(**{column: stored.pk}).update(**{column: instance.pk})
            stored.delete()


def _reuse_gate_id(instance: Gate, raw: bool, using: str, **kwargs: Any) -> None:
    """Workers create gates under new ids, and no row refers to one."""
    if raw:
        stored = Gate.objects.using(using).filter(scope=instance.scope, name=instance.name).first()
        instance.pk = stored.pk if stored else instance.pk


def _link_returned_work(instance: Job, raw: bool, using: str, **kwargs: Any) -> None:
    """A 0.1.0 dump lacks `active_cron_id`. Either the occurrence or its child may load first."""
    is_parent = instance.cron_ticker_id and instance.has_children
    if raw and (is_parent or instance.kind == Kind.RETURNED):
        jobs = Job.objects.using(using)
        unlinked = jobs.filter(
            Q(pk=instance.pk) | Q(parent_id=instance.pk),
            kind=Kind.RETURNED,
            status=Status.WAITING,
            active_cron_id=None,
            parent__cron_ticker__isnull=False,
        )
        for job_id, cron_id in unlinked.values_list("pk", "parent__cron_ticker_id"):
            jobs.filter(pk=job_id).update_unchecked(active_cron_id=cron_id)
