"""Write throughput of the API and the admin, and the start-up time that the app adds."""

import os
import statistics
import subprocess
import sys
import timeit

from benchmarks.base import run_workload
from benchmarks.features import measure_rate
from benchmarks.pages import API, JOBS, Pages

SETUP_SCRIPT = (
    "import django, django.conf as conf; conf.settings.configure(INSTALLED_APPS={}, "
    "DATABASES={{'default': {{'ENGINE': 'django.db.backends.sqlite3'}}}}); django.setup()"
)


class Interfaces(Pages):
    def measure_writes(self, count):
        """Return the rows per second of each kind of write."""
        jobs = [{"function": "sync", "arguments": {"n": n}} for n in range(count)]
        crons = [{"function": "noop", "expression": f"{n % 60} 3 * * *"} for n in range(count)]
        sample, added = jobs[: count // 25], []
        form = {"function": "sync", "arguments": '{"n": 1}'}

        def send_request(method, path, body):
            response = method(f"{API}{path}/", body, content_type="application/json")
            assert response.status_code < 300, response.content
            return response.content and response.json()

        def submit_form():
            assert self.client.post(f"{JOBS}add/", form).status_code == 302

        post, patch = self.client.post, self.client.patch
        requests = {
            "API: add a batch of jobs": lambda: added.extend(
                send_request(post, "time-tickers/batch", jobs)
            ),
            "API: edit that batch": lambda: send_request(
                patch, "time-tickers/batch", [{"id": job["id"], "priority": 5} for job in added]
            ),
            "API: delete that batch": lambda: send_request(
                post, "time-tickers/batch-delete", {"ids": [job["id"] for job in added]}
            ),
            "API: add a group": lambda: send_request(post, "time-tickers", {"group": jobs}),
            "API: add a batch of crons": lambda: send_request(post, "cron-tickers/batch", crons),
        }
        return {name: measure_rate(count, each) for name, each in requests.items()} | {
            "API: add one job": measure_rate(
                len(sample), lambda: [send_request(post, "time-tickers", job) for job in sample]
            ),
            "Admin: add one job": measure_rate(
                len(sample), lambda: [submit_form() for _ in sample]
            ),
        }

    def measure_startups(self):
        """Return the median milliseconds of nine runs of each command."""
        del os.environ["BENCH_WEB"]
        auth = ["django.contrib.contenttypes", "django.contrib.auth"]
        commands = {
            "django.setup(), without the app": ["-c", SETUP_SCRIPT.format(auth)],
            "django.setup(), with it": ["-c", SETUP_SCRIPT.format([*auth, "django_ticker"])],
            "manage.py check": ["-m", "django", "check"],
            "manage.py ticker run": ["-m", "django", "ticker", "run", "noop"],
            "manage.py runticker --once": ["-m", "django", "runticker", "--once"],
        }
        return {name: 1000 * self.time_command(command) for name, command in commands.items()}

    def time_command(self, arguments):
        def run_command():
            subprocess.run([sys.executable, *arguments], check=True, stdout=subprocess.DEVNULL)

        return statistics.median(timeit.repeat(run_command, number=1, repeat=9))


if __name__ == "__main__":
    run_workload(Interfaces)
