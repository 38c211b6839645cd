"""A signal receiver and a log handler that never return."""

import logging
import time

from django_ticker import signals
from tests.support import event_log


def block_forever(component):
    event_log.write_event(f"hanging {component}")
    time.sleep(600)


class Handler(logging.Handler):
    def handle(self, record):
        block_forever("handler")


signals.ticker_failed.connect(lambda **details: block_forever("receiver"), weak=False)
logging.getLogger("django_ticker").addHandler(Handler(logging.ERROR))
