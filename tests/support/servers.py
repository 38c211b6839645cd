"""Temporary database servers on loopback, started from the installed binaries."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.waiting import wait_until

# The servers exit if they are started as root.
USER = {"user": "nobody", "group": "nogroup"} if os.name == "posix" and not os.getuid() else {}


def get_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def find_binary(name):
    directories = [
        os.environ["PATH"],
        "/usr/sbin",
        *map(str, Path("/usr/lib/postgresql").glob("*/bin")),
    ]
    if path := shutil.which(name, path=os.pathsep.join(directories)):
        return path
    raise RuntimeError(f"{name} was not found in PATH, /usr/sbin or /usr/lib/postgresql.")


class Server:
    stop_signal = signal.SIGTERM

    def __init__(self):
        self.directory = Path(tempfile.mkdtemp(prefix="ticker-db-"))
        if USER:
            shutil.chown(self.directory, **USER)
        self.port = get_free_port()
        self.process = None

    def __enter__(self):
        self.initialize()
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self.directory)

    def initialize(self):
        pass

    def start(self):
        log = self.directory / "server.log"
        with log.open("a") as output:
            self.process = subprocess.Popen(
                self.build_command(), stdout=output, stderr=output, cwd=self.directory, **USER
            )
        wait_until(
            lambda: self.process.poll() is not None or self.is_accepting_connections(), timeout=90
        )
        assert self.process.poll() is None, log.read_text()

    def stop(self):
        if self.process:
            self.process.send_signal(self.stop_signal)
            self.process.wait()

    def restart(self):
        self.stop()
        self.start()

    def run_command(self, *command):
        subprocess.run(command, check=True, capture_output=True, cwd=self.directory, **USER)


class SQLite(Server):
    def start(self):
        pass

    @property
    def settings(self):
        name = str(self.directory / "ticker.sqlite3")
        return {"ENGINE": "django.db.backends.sqlite3", "NAME": name}


class PostgreSQL(Server):
    stop_signal = signal.SIGINT

    def initialize(self):
        self.run_command(
            find_binary("initdb"), "-D", "data", "-U", "ticker", "-A", "trust", "-E", "UTF8", "-N"
        )

    def build_command(self):
        address = ["-h", "127.0.0.1", "-p", str(self.port), "-k", str(self.directory)]
        return [find_binary("postgres"), "-D", "data", *address]

    def is_accepting_connections(self):
        import psycopg

        try:
            psycopg.connect(self.url, connect_timeout=2).close()
        except psycopg.OperationalError:
            return False
        return True

    @property
    def url(self):
        return f"postgresql://ticker@127.0.0.1:{self.port}/postgres"

    @property
    def settings(self):
        address = {"HOST": "127.0.0.1", "PORT": self.port, "USER": "ticker"}
        return {"ENGINE": "django.db.backends.postgresql", "NAME": "postgres", **address}


class PgBouncer(PostgreSQL):
    """In transaction mode, in front of the server on `server_port`."""

    stop_signal = signal.SIGQUIT

    def __init__(self, server_port):
        super().__init__()
        self.server_port = server_port

    def initialize(self):
        (self.directory / "users").write_text('"ticker" ""\n')
        (self.directory / "pgbouncer.ini").write_text(
            f"[databases]\n* = host=127.0.0.1 port={self.server_port}\n"
            f"[pgbouncer]\nlisten_addr = 127.0.0.1\nlisten_port = {self.port}\n"
            "unix_socket_dir =\nauth_type = trust\nauth_file = users\npool_mode = transaction\n"
            "default_pool_size = 5\nserver_round_robin = 1\n"
        )

    def build_command(self):
        return [find_binary("pgbouncer"), "pgbouncer.ini"]


class MariaDB(Server):
    @property
    def directory_options(self):
        # MariaDB clears tmpdir at start-up, so two servers can't share one.
        return [f"--datadir={self.directory}/data", f"--tmpdir={self.directory}"]

    def initialize(self):
        self.run_command(
            find_binary("mariadb-install-db"),
            "--no-defaults",
            *self.directory_options,
            "--skip-test-db",
        )
        (self.directory / "start.sql").write_text(
            "CREATE DATABASE IF NOT EXISTS ticker;\n"
            "CREATE USER IF NOT EXISTS ticker@'127.0.0.1';\n"
            "GRANT ALL ON *.* TO ticker@'127.0.0.1' WITH GRANT OPTION;\n"
        )

    def build_command(self):
        return [
            find_binary("mariadbd"),
            "--no-defaults",
            *self.directory_options,
            f"--socket={self.directory}/socket",
            f"--init-file={self.directory}/start.sql",
            f"--port={self.port}",
            "--bind-address=127.0.0.1",
            "--skip-name-resolve",
            "--character-set-server=utf8mb4",
            "--default-time-zone=+05:00",  # Nothing may depend on the server's zone.
        ]

    def is_accepting_connections(self):
        import MySQLdb

        try:
            MySQLdb.connect(host="127.0.0.1", port=self.port, user="ticker").close()
        except MySQLdb.OperationalError:
            return False
        return True

    @property
    def settings(self):
        address = {"HOST": "127.0.0.1", "PORT": self.port, "USER": "ticker"}
        return {"ENGINE": "django.db.backends.mysql", "NAME": "ticker", **address}


SERVERS = {"sqlite": SQLite, "postgresql": PostgreSQL, "mariadb": MariaDB}
