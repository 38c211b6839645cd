"""Base `ModelAdmin` classes."""

from collections.abc import Callable
from typing import Any, ClassVar

from django.contrib import admin, messages
from django.contrib.admin import ActionLocation
from django.contrib.admin.utils import unquote
from django.core.exceptions import PermissionDenied, ValidationError
from django.db import IntegrityError, models
from django.forms import Textarea
from django.http import Http404, HttpRequest, HttpResponse, HttpResponseRedirect
from django.template.response import TemplateResponse
from django.urls import URLPattern, path, reverse
from django.utils.translation import gettext_lazy as _

from django_ticker.admin import actions, forms
from django_ticker.exceptions import TickerValidationError
from django_ticker.models.fields import SecondsField
from django_ticker.monitoring.access import Access
from django_ticker.monitoring.functions import describe_function
from django_ticker.options import JOB_OPTIONS
from django_ticker.registry import registry

OPTIONS_FIELDSET: Any = (
    _("Options"),
    {
        "classes": ["collapse"],
        "description": _("An empty option uses the function's value."),
        "fields": JOB_OPTIONS,
    },
)


def build_column(label: Any, render: Callable[[Any], object]) -> Any:
    return admin.display(description=label)(lambda model_admin, row: render(row))


class BaseAdmin(admin.ModelAdmin):  # type: ignore[type-arg]
    show_facets = admin.ShowFacets.NEVER
    show_full_result_count = False

    class Media:
        css = {"all": ["django_ticker/admin.css"]}
        js = ["django_ticker/admin.js"]


class TickerAdmin(BaseAdmin):
    form = forms.TickerForm
    list_per_page = 50
    formfield_overrides = {
        models.TextField: {"widget": Textarea({"rows": 2, "class": "vLargeTextField"})}
    }
    deletion_note: ClassVar[Any]
    fragment_names = ["function"]  # The HTML that admin.js fetches, each from `<name>_view`.

    def formfield_for_dbfield(self, db_field: Any, request: HttpRequest, **kwargs: Any) -> Any:
        if isinstance(db_field, SecondsField):
            label = db_field.verbose_name.capitalize()
            help_text = _("Seconds, or a duration such as 90m or 1h 30m.")
            return forms.SecondsField(label=label, required=False, help_text=help_text)
        return super().formfield_for_dbfield(db_field, request, **kwargs)

    def get_admin_url(self, view: str) -> str:
        name = f"admin:{self.opts.app_label}_{self.opts.model_name}_{view}"
        return reverse(name, current_app=self.admin_site.name)

    def get_urls(self) -> list[URLPattern]:
        prefix = f"{self.opts.app_label}_{self.opts.model_name}"
        wrap = self.admin_site.admin_view
        return [
            path(f"{name}/", wrap(getattr(self, f"{name}_view")), name=f"{prefix}_{name}")
            for name in self.fragment_names
        ] + super().get_urls()

    def render_fragment(self, request: HttpRequest, name: str, **context: Any) -> HttpResponse:
        if not (self.has_view_permission(request) or self.has_add_permission(request)):
            raise PermissionDenied
        return TemplateResponse(request, f"admin/django_ticker/parts/{name}.html", context)

    def function_view(self, request: HttpRequest) -> HttpResponse:
        if not (Access.from_user(request.user).functions or self.has_add_permission(request)):
            raise PermissionDenied
        spec = registry.functions.get(request.GET.get("name", ""))
        return self.render_fragment(request, "function", function=spec and describe_function(spec))

    def get_detail_context(self, request: HttpRequest, ticker: Any) -> dict[str, Any]:
        """Return template variables, and as `action_names` the actions that apply to `ticker`."""
        raise NotImplementedError

    def render_change_form(
        self, request: HttpRequest, context: dict[str, Any], *args: Any, **kwargs: Any
    ) -> HttpResponse:
        # Buttons outside the form replace the action menu, so that Enter in a field still saves.
        urls = {name: self.get_admin_url(name) for name in self.fragment_names}
        context.update(action_form=None, fragment_urls=urls)
        if ticker := context["original"]:
            allowed = self.get_actions(request, action_location=ActionLocation.CHANGE_FORM)
            context.update(self.get_detail_context(request, ticker))
            names = context["action_names"]
            buttons = [(name, allowed[name].description) for name in names if name in allowed]
            context.update(buttons=buttons, title=str(ticker), subtitle=None)
        return super().render_change_form(request, context, *args, **kwargs)

    def changeform_view(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponse:
        try:
            return super().changeform_view(request, *args, **kwargs)
        except (TickerValidationError, IntegrityError) as error:
            # A concurrent write happened between form validation and the save.
            self.message_user(request, _("Nothing was saved. %s") % error, messages.ERROR)
            return HttpResponseRedirect(request.get_full_path())

    def response_action(self, request: HttpRequest, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().response_action(request, *args, **kwargs)
        except ValidationError as error:  # A selected id is malformed.
            self.message_user(request, " ".join(error.messages), messages.ERROR)
            return None

    def delete_view(self, request: HttpRequest, object_id: str, extra_context: Any = None) -> Any:
        ticker = self.get_object(request, unquote(object_id))
        if not self.has_delete_permission(request, ticker):
            raise PermissionDenied
        if ticker is None:
            raise Http404
        queryset = self.get_queryset(request).filter(pk=ticker.pk)
        confirmation = actions.delete_selected(self, request, queryset)
        return confirmation or HttpResponseRedirect(self.get_admin_url("changelist"))
