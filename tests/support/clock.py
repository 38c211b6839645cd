"""The clock offset of the workers that load `tests.project.stepped_clock`."""

from tests.support.event_log import get_directory


def set_clock_offset(seconds):
    temporary_path = get_directory() / "clock-offset.tmp"
    temporary_path.write_text(str(seconds))
    temporary_path.replace(get_directory() / "clock-offset")


def read_clock_offset():
    try:
        return float((get_directory() / "clock-offset").read_text())
    except FileNotFoundError:
        return 0.0
