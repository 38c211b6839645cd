"""Tags and filters for the admin's templates."""

from typing import Any

from django import template

from django_ticker.models import Job
from django_ticker.monitoring import html
from django_ticker.monitoring.access import Access
from django_ticker.monitoring.formatting import format_datetime
from django_ticker.monitoring.overview import build_overview

register = template.Library()

register.filter(html.format_job_duration)
register.filter(html.format_json)
register.filter(html.format_lateness)
register.filter(html.render_badge)
register.filter(html.render_datetime)
register.filter(html.render_progress_bar)


@register.filter
def format_local_datetime(value: Any) -> str:
    """Format `value` with its weekday, in its own time zone and not the current one."""
    return f"{value:%a} {format_datetime(value, value.tzinfo)}"


@register.simple_tag(takes_context=True)
def get_job_url(context: template.Context, job: Job) -> str:
    return html.get_job_url(job, context["request"].current_app)


@register.inclusion_tag("admin/django_ticker/parts/overview.html", takes_context=True)
def render_overview(context: template.Context) -> dict[str, Any]:
    models = [model for app in context["app_list"] for model in app["models"]]
    urls = {model["object_name"]: model["admin_url"] for model in models if model["admin_url"]}
    access = Access.from_user(context["request"].user)
    return build_overview(urls, access) | {"request": context["request"]} if urls else {}
