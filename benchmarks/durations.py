"""Job durations from 1 ms to 1 s, and the rate at which a worker with no overhead runs them."""

import random
import statistics

THREAD_COUNT = 8


def build_durations(count):
    """Return `count` durations in seconds, evenly spaced on a logarithmic scale and shuffled."""
    durations = [0.001 * 1000 ** (index / (count - 1)) for index in range(count)]
    random.Random(1).shuffle(durations)
    return durations


def compute_ideal_rate(count):
    return THREAD_COUNT / statistics.mean(build_durations(count))
