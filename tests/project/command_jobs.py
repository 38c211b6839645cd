"""Scheduled commands that use their process as they could from a terminal."""

import ctypes
import logging
import multiprocessing
import os
import signal
import subprocess
import sys

from django.core.management import BaseCommand

from django_ticker import schedule


class ProcessCommand(BaseCommand):
    requires_system_checks = ()

    def add_arguments(self, parser):
        parser.add_argument("action")

    def handle(self, action, **options):
        getattr(self, action)()

    def pass_streams(self):
        self.stdout.write("first")
        subprocess.run(
            "echo second; echo third >&2", shell=True, stdout=self.stdout, stderr=self.stderr
        )
        self.stderr.write("fourth")
        self.stdout.buffer.write(b"fifth \xff\n")

    def write_large_output(self):
        subprocess.run(["seq", "500000"], stdout=self.stdout)

    def start_background_writer(self):
        script = 'while [ ! -e "$TEST_DIRECTORY/gate" ]; do echo running; sleep 0.01; done'
        subprocess.run(f"echo started; ({script}) &", shell=True, stdout=self.stdout)

    def write_from_fork(self):
        process = multiprocessing.get_context("fork").Process(
            target=self.stdout.write, args=["child"]
        )
        process.start()
        process.join()

    def inherit_descriptors(self):
        print("from print")
        subprocess.run(["echo", "from a subprocess"])
        logging.getLogger("shop").warning("from a logger")
        os.write(2, b"from descriptor 2\n")
        print("from sys.stderr", file=sys.stderr)
        ctypes.CDLL(None).puts(b"from C")

    def set_alarm(self):
        has_handler = signal.signal(signal.SIGUSR2, print) is print
        self.stdout.write(f"{os.getpid()} {has_handler} {signal.alarm(1000)}")


def declare_command(action):
    return schedule.command(action, ProcessCommand(), action).repeat("0 0 1 1 *")
