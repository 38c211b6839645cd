"""`manage.py demo`: the shop, a worker and the admin, on a temporary SQLite file."""

import math
import os
import secrets
import signal
import subprocess
import sys
import tempfile
import threading
import time
from argparse import ArgumentParser
from datetime import timedelta
from pathlib import Path
from typing import Any

from django.conf import settings
from django.contrib.auth.models import User
from django.contrib.staticfiles.handlers import StaticFilesHandler
from django.core.management import BaseCommand, call_command
from django.core.servers.basehttp import ThreadedWSGIServer, WSGIRequestHandler
from django.core.wsgi import get_wsgi_application
from django.db import connection
from django.utils import timezone

from django_ticker import Status
from django_ticker.models import Job
from example_project.shop import history, orders, tickers


class QuietHandler(WSGIRequestHandler):
    def log_message(self, *args: Any) -> None:
        pass


class Command(BaseCommand):
    help = "Runs the example shop with a worker, and serves its admin on this machine."

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "--port", type=int, default=8000, help="falls back to a free port if it is in use"
        )
        parser.add_argument(
            "--seconds", type=float, help="stop after this long (default: at Ctrl-C)"
        )

    def handle(self, port: int, seconds: float | None, **options: Any) -> None:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with tempfile.TemporaryDirectory(prefix="ticker-demo-") as directory:
            connection.close()
            path = connection.settings_dict["NAME"] = str(Path(directory) / "shop.sqlite3")
            call_command("migrate", verbosity=0)
            history.create_sample_history()
            self.serve_admin(port)
            command = [sys.executable, "-m", "django", "runticker", "--shutdown-grace", "1"]
            worker = subprocess.Popen(
                command, env=os.environ | {"SHOP_DATABASE": path}, cwd=settings.BASE_DIR.parent
            )
            try:
                self.show_jobs(until=time.monotonic() + (seconds or math.inf))
            except KeyboardInterrupt:
                pass
            finally:
                worker.terminate()
                worker.wait()
                connection.close()

    def serve_admin(self, port: int) -> None:
        try:
            server = ThreadedWSGIServer(("127.0.0.1", port), QuietHandler)
        except OSError:
            server = ThreadedWSGIServer(("127.0.0.1", 0), QuietHandler)
        server.set_app(StaticFilesHandler(get_wsgi_application()))
        threading.Thread(target=server.serve_forever, daemon=True).start()
        password = secrets.token_urlsafe(9)
        User.objects.create_superuser("demo", password=password)
        self.write_line(f"Admin: http://127.0.0.1:{server.server_port}/admin/django_ticker/")
        self.write_line(f"Log in as demo with the password {password}\nCtrl-C stops the demo.\n")

    def show_jobs(self, until: float) -> None:
        """Enqueue sample jobs, and print each change of a job's status."""
        jobs = Job.objects.filter(created_at__gte=timezone.now(), kind="").order_by("pk")
        orders.place_order("ada@example.com", remind_after=timedelta(seconds=3))
        orders.mark_paid(orders.place_order("grace@example.com"))
        tickers.start_import([f"SKU-{n},{n}.50" for n in range(120)])
        shown: dict[object, tuple[str, int]] = {}
        while time.monotonic() < until:
            for job in jobs.all():
                if shown.get(job.pk) != (state := (job.status, job.retry_count)):
                    shown[job.pk] = state
                    if job.status not in (Status.READY, Status.WAITING):
                        note = job.reason or job.return_value or job.description
                        self.write_line(
                            f"{timezone.localtime():%H:%M:%S}  "
                            f"{job.function:22}{job.status:11}{note}"
                        )
            time.sleep(0.1)

    def write_line(self, text: str) -> None:
        self.stdout.write(text)
        self.stdout.flush()
