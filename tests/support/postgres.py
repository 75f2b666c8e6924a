"""A PostgreSQL server of the tests' own, on a free port of the loopback address."""

import contextlib
import itertools
import os
import pwd
import secrets
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg

MISSING = "PostgreSQL's initdb and pg_ctl were not found; install PostgreSQL 15 or newer"
# It waits for a line or the end of its input, so the server goes even if its owner is killed.
CLEAN_UP = 'read _; "$0" stop -D "$1/data" -m immediate; rm -rf "$1"'


def binaries():
    """The folder of initdb and pg_ctl, or None. Debian keeps it off the path."""
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
    found = shutil.which("initdb", path=os.pathsep.join([*os.get_exec_path(), *map(str, debian)]))
    return found and Path(found).resolve().parent


def unprivileged():
    """The options that start a process as a user whom PostgreSQL accepts, which root is not."""
    nobody = pwd.getpwnam("nobody")
    as_nobody = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    return as_nobody if os.geteuid() == 0 else {}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server(contextlib.AbstractContextManager):
    """It runs from the start. Unless it is `durable`, it never waits for the disk.

    Like most servers, it asks for a password and sorts text as a dictionary does.
    """

    def __init__(self, durable=False):
        self._binaries = binaries()
        if not self._binaries:
            raise RuntimeError(MISSING)
        self.port, self.password = free_port(), secrets.token_hex(12)
        self.folder, self._numbers = Path(tempfile.mkdtemp(prefix="loopl-pg-")), itertools.count()
        self.log, self.running = self.folder / "log", False
        (self.folder / "password").write_text(self.password)
        for path in self.folder, self.folder / "password":  # The umask may keep others out.
            os.chown(path, unprivileged().get("user", -1), -1)
        self._cleaner = subprocess.Popen(
            ["sh", "-c", CLEAN_UP, self._binaries / "pg_ctl", self.folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd="/",
            start_new_session=True,
            **unprivileged(),
        )
        login = "--username=loopl --pwfile=password --auth=scram-sha-256"
        locale = "--encoding=UTF8 --locale=C --locale-provider=icu --icu-locale=en"
        self._run("initdb", "--no-sync", *login.split(), *locale.split())
        with (self.folder / "data" / "postgresql.conf").open("a") as settings:
            settings.write(f"listen_addresses = '127.0.0.1'\nport = {self.port}\n")
            settings.write(f"unix_socket_directories = ''\nfsync = {durable}\n")
        self.start()

    def start(self):
        if not self.running:
            self._run("pg_ctl", "start", "--log", self.log)
            self.running = True

    def stop(self, mode="fast"):
        """The mode "immediate" is a crash, from which the next start recovers."""
        self._run("pg_ctl", "stop", "--mode", mode)
        self.running = False

    def restart(self, mode="fast"):
        self.stop(mode)
        self.start()

    def url(self, database="postgres"):
        return f"postgresql://loopl:{self.password}@127.0.0.1:{self.port}/{database}"

    def new_database(self, options=""):
        """The URL of a new, empty database."""
        name = f"test_{next(self._numbers)}"
        execute(self.url(), f"CREATE DATABASE {name} {options}")
        return self.url(name)

    def drop_database(self, url):
        execute(self.url(), f"DROP DATABASE {url.rpartition('/')[2]} WITH (FORCE)")

    def __exit__(self, *raised):
        self._cleaner.communicate(b"\n")

    def _run(self, program, *arguments):
        command = [self._binaries / program, "-D", self.folder / "data", *arguments]
        options = {"cwd": self.folder, "env": {"LC_ALL": "C"}, **unprivileged()}
        done = subprocess.run(command, capture_output=True, text=True, **options)
        if done.returncode:
            log = self.log.read_text()[-2000:] if self.log.exists() else ""
            raise RuntimeError(f"{program} failed: {done.stderr}{log}")


def execute(url, sql, values=None):
    """Run SQL on a connection of its own, and return the rows if there are any."""
    with psycopg.connect(url, autocommit=True) as db:
        cursor = db.execute(sql, values)
        return None if cursor.description is None else cursor.fetchall()


def dump(url, *options):
    """The store as plain SQL that `execute` can run: no comments, and no commands for psql."""
    command = [binaries() / "pg_dump", "--schema=loopl", "--no-owner", "--inserts", *options, url]
    lines = subprocess.check_output(command, encoding="utf-8").split("\n")
    return "".join(f"{line}\n" for line in lines if line and not line.startswith(("--", "\\")))


def cut_connections(url):
    """End every session on a database, and count them."""
    sql = """SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE pid <> pg_backend_pid()
        AND datname = current_database() AND backend_type = 'client backend'"""
    return len(execute(url, sql))
