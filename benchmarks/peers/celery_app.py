"""The Celery application that the workers load."""

import os

import django
from celery import Celery, signals

from benchmarks import counter
from benchmarks.project.middleware import NoOpMiddleware

django.setup()

from benchmarks.project.production import run_production_job  # noqa: E402

# Without the Django fixup, which closes database connections around each task.
app = Celery(broker=os.environ["BENCH_BROKER"], backend=os.environ["BENCH_RESULTS"], fixups=[])
app.conf.update(worker_disable_rate_limits=True, worker_enable_remote_control=False)
middleware = NoOpMiddleware()


def ignore_signal(**details):
    pass


# With a receiver, Celery leaves logging to Django's LOGGING, which drops its per-task INFO lines.
signals.setup_logging.connect(ignore_signal)
if os.environ["BENCH_KIND"] == "production":
    signals.task_prerun.connect(ignore_signal)
    signals.task_success.connect(ignore_signal)
else:
    # Only acks_late needs Redis to track unacknowledged messages, which costs two writes a task.
    app.conf.broker_transport_options = {"ack_emulation": False}


@app.task(
    name="production", time_limit=60, acks_late=True, autoretry_for=[Exception], max_retries=3
)
def production(n):
    with middleware.around(None):
        return run_production_job(n)


@app.task(name="timeout", time_limit=60)
def with_timeout(n):
    counter.record_start(n)
