"""Adds the offset from `set_clock_offset()` to the database time that a worker sees."""

from django_ticker import clock
from tests.support.clock import read_clock_offset

_synchronize_offset = clock.synchronize_offset


def synchronize_stepped_offset(database_time, sent_at, received_at):
    return _synchronize_offset(database_time + read_clock_offset(), sent_at, received_at)


clock.synchronize_offset = synchronize_stepped_offset
