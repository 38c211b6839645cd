"""Admin forms. They convert text to values, and leave validation to the models."""

import json
from datetime import timedelta
from typing import Any

from django import forms
from django.contrib.admin.widgets import AdminSplitDateTime
from django.utils import timezone
from django.utils.translation import gettext_lazy as _

from django_ticker import clock
from django_ticker.choices import OnConflict
from django_ticker.jobs.uniqueness import build_key_fields, validate_key_options
from django_ticker.monitoring.html import format_json
from django_ticker.options import read_option
from django_ticker.registry import registry
from django_ticker.validators import UNIT_SECONDS, to_duration


class ArgumentsField(forms.CharField):
    """Unlike `forms.JSONField`, redisplays an invalid value exactly as it was typed."""

    widget = forms.Textarea(attrs={"rows": 4, "class": "vLargeTextField ticker-code"})

    def prepare_value(self, value: object) -> object:
        return value if isinstance(value, str | None) else format_json(value) if value else ""

    def clean(self, value: str | None) -> object:
        try:
            return json.loads(super().clean(value) or "{}")
        except (ValueError, RecursionError) as error:
            message = _('arguments is not valid JSON (%(error)s). Example: {"order_id": 7}.')
            raise forms.ValidationError(message, params={"error": error}) from None

    def has_changed(self, initial: object, data: str | None) -> bool:
        return str(self.prepare_value(initial) or "").splitlines() != (data or "").splitlines()


class SecondsField(forms.CharField):
    def prepare_value(self, value: object) -> object:
        if not isinstance(value, timedelta):
            return value
        seconds = value.total_seconds()
        for unit, size in UNIT_SECONDS.items():
            if seconds % size == 0:
                return f"{seconds // size:.0f}{unit}"
        return str(seconds)

    def clean(self, value: str | None) -> timedelta | None:
        return to_duration(text) if (text := super().clean(value)) else None

    def has_changed(self, initial: object, data: str | None) -> bool:
        return super().has_changed(self.prepare_value(initial), data)


class IntervalsField(SecondsField):
    def prepare_value(self, value: object) -> object:
        return ", ".join(map(str, value)) if isinstance(value, list) else value

    def clean(self, value: str | None) -> Any:
        intervals = (forms.CharField.clean(self, value) or "").strip("[] ").split(",")
        return [interval for interval in intervals if interval.strip()] or None


class TickerForm(forms.ModelForm):  # type: ignore[type-arg]
    function = forms.ChoiceField(label=_("Function"))
    arguments = ArgumentsField(
        label=_("Arguments"), required=False, help_text=_("JSON, by parameter name.")
    )
    retry_intervals = IntervalsField(
        label=_("Retry intervals"), required=False, help_text=_("Such as 30, 60, 5m.")
    )

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if function := self.fields.get("function"):
            names = sorted({*registry.functions, self.instance.function} - {""})
            function.choices = [("", _("Choose a function")), *((name, name) for name in names)]  # type: ignore[attr-defined]
        is_new = self.instance._state.adding
        if is_new and "run_after" in self.fields:
            self.initial["run_after"] = self.fields["run_after"].initial = None
        for name, field in self.fields.items():
            # The hidden initial value distinguishes an edit from a value that has become stale.
            has_initial = any(key.startswith(self.add_initial_prefix(name)) for key in self.data)
            field.show_hidden_initial = not is_new and (has_initial or not self.is_bound)
            if isinstance(field, forms.SplitDateTimeField):
                field.help_text = _("In %s.") % timezone.get_current_timezone_name()

    def clean(self) -> dict[str, Any]:
        super().clean()
        if not self.instance._state.adding:
            for name in self.cleaned_data.keys() - set(self.changed_data):
                self.cleaned_data[name] = getattr(self.instance, name)
        return self.cleaned_data


class NewJobForm(TickerForm):
    on_conflict = forms.ChoiceField(
        label=_("If a job holds the key"),
        choices=[
            (OnConflict.KEEP, _("Keep that job, and add none")),
            (OnConflict.REPLACE, _("Replace its time and arguments")),
        ],
        required=False,
    )
    unique_for = SecondsField(
        label=_("Hold the key for"),
        required=False,
        help_text=_("Such as 1d. If empty, the key is released when the job starts."),
    )

    def clean(self) -> dict[str, Any]:
        values = super().clean()
        if self.errors:
            return values
        validate_key_options(values)
        unique_for = read_option("unique_for", values["unique_for"])
        fields = build_key_fields(values["function"], values.get("key"), unique_for, clock.now())
        vars(self.instance).update(fields, on_conflict=values["on_conflict"])
        return values


class BackfillForm(forms.Form):
    start = forms.SplitDateTimeField(label=_("From"), widget=AdminSplitDateTime)
    end = forms.SplitDateTimeField(label=_("Up to and including"), widget=AdminSplitDateTime)
    force = forms.BooleanField(label=_("Even if that history was pruned"), required=False)
