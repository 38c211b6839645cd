"""Display helpers for the admin and its templates. `render_*` functions return escaped HTML."""

import json
from datetime import datetime, timedelta

from django.urls import NoReverseMatch, reverse
from django.utils.html import format_html
from django.utils.safestring import SafeString
from django.utils.translation import gettext as _

from django_ticker import clock
from django_ticker.choices import Status
from django_ticker.context import Progress
from django_ticker.models import Job
from django_ticker.monitoring import formatting

EMPTY_VALUE = "\N{EN DASH}"


def get_job_url(job: Job, site: str) -> str:
    model = "cronoccurrence" if job.origin else "timeticker"
    try:
        return reverse(f"admin:django_ticker_{model}_change", args=[job.pk], current_app=site)
    except NoReverseMatch:  # The model is not registered on `site`.
        return ""


def render_badge(kind: str, label: object = None) -> SafeString:
    if label is None:
        label = Status(kind).label if kind in Status.values else kind
    return format_html('<span class="ticker-badge ticker-{}">{}</span>', kind, label)


def render_datetime(value: datetime | None) -> str:
    if value is None:
        return EMPTY_VALUE
    html = '<time datetime="{}">{time}<small>{relative}</small></time>'
    return format_html(html, clock.to_utc(value).isoformat(), **formatting.describe_datetime(value))


def format_lateness(job: Job) -> str:
    """Format the time from `run_after` to `started_at`, or to now for a ready job."""
    start = clock.now() if job.status == Status.READY else job.started_at
    if job.kind or job.status == Status.SCHEDULED or not start:
        return EMPTY_VALUE
    lateness = clock.to_utc(start) - clock.to_utc(job.run_after)
    return formatting.format_duration(max(timedelta(0), lateness))


def format_job_duration(job: Job) -> str:
    if job.status == Status.RUNNING and job.started_at:
        elapsed = clock.now() - clock.to_utc(job.started_at)
        return _("%s so far") % formatting.format_duration(elapsed)
    return EMPTY_VALUE if job.duration is None else formatting.format_duration(job.duration)


def render_progress_bar(progress: Progress | None) -> str:
    if progress is None:
        return ""
    done, total, message = progress
    text = f"{done:g} / {total:g} {message}" if total else f"{done:g} {message}"
    attributes = format_html('value="{}" max="{}"', str(done), str(total)) if total else ""
    html = '<span class="ticker-progress"><progress {}></progress> {}</span>'
    return format_html(html, attributes, text)


def format_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)
