"""Keeps Django templates from calling methods that change data."""

from collections.abc import Callable


def alters_data[F: Callable[..., object]](method: F) -> F:
    """Mark `method` so that a template variable such as `{{ job.cancel }}` does not call it."""
    method.alters_data = True  # type: ignore[attr-defined]
    return method
