"""Functions that return work. Importing this module registers them."""

from django_ticker import get_context, sequence, ticker_function
from tests.support import event_log


@ticker_function("pipeline")
def pipeline(depth: int = 0):
    """Returns `extract` then `load`, under `depth` more levels of returned work."""
    event_log.write_event("pipeline", label=get_context().previous_success)
    return pipeline.step(depth - 1) if depth else sequence(extract.step(), load.step())


@ticker_function("extract", queue_name="etl")
def extract():
    pass


@ticker_function("load", queue_name="etl")
def load():
    if not event_log.is_open("warehouse"):
        raise ConnectionError("The warehouse is down.")
