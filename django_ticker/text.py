"""Formats values for messages, and makes any text safe to store and to log."""

import reprlib

MAX_TEXT_BYTES = 64 * 1024
MAX_REASON_BYTES = 1000

_TRUNCATION_MARKER = "\n[... cut ...]\n"

format_value = reprlib.Repr(maxstring=80, maxother=80).repr


def get_dotted_path(function: object) -> str:
    return f"{function.__module__}.{getattr(function, '__qualname__', type(function).__name__)}"


def to_storable_text(text: str, limit: int = MAX_TEXT_BYTES) -> str:
    """Escape NUL and lone surrogates, and truncate the middle of `text` to fit `limit` bytes."""
    if len(text) > 2 * limit:
        text = text[:limit] + text[-limit:]
    data = text.replace("\0", "\\x00").encode(errors="backslashreplace")
    if len(data) > limit:
        half = (limit - len(_TRUNCATION_MARKER)) // 2
        data = data[:half] + _TRUNCATION_MARKER.encode() + data[-half:]
    return data.decode(errors="ignore")


def is_storable(text: str) -> bool:
    """PostgreSQL rejects NUL characters and lone surrogates."""
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            return False
    return "\0" not in text


def to_single_line(text: str) -> str:
    """Escape control characters, to prevent log injection and terminal escape sequences."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
