"""What tools, scripts and people do to a store while its daemon runs."""

import contextlib
import shutil
import subprocess
import sys
from pathlib import Path

BACK_UP = "import sqlite3, sys; sqlite3.connect(sys.argv[1]).backup(sqlite3.connect(sys.argv[2]))"
LOCK = """import sqlite3, sys
(db := sqlite3.connect(sys.argv[1], timeout=60)).execute("BEGIN IMMEDIATE")
print(flush=True)
sys.stdin.read()"""


def read_files(folder):
    """As a tool that searches a folder does. Closing a file drops the process's POSIX locks."""
    for path in folder.iterdir():
        with contextlib.suppress(OSError), path.open("rb") as file:
            file.read(100)


def back_up(store):
    """As `sqlite3 agent.db ".backup backup"` does."""
    (backup := store.with_name("backup")).unlink(missing_ok=True)
    subprocess.run([sys.executable, "-SIc", BACK_UP, store, backup], check=True)
    return backup


@contextlib.contextmanager
def locked(store):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-SIc", LOCK, store], **pipes) as process:
        assert process.stdout.readline()
        yield


def delete(store, *suffixes):
    for suffix in suffixes:
        Path(f"{store}{suffix}").unlink(missing_ok=True)


def as_after_a_kill(store):
    """A copy of what the next start would find if the daemon, which must be at rest, died now."""
    copy = store.with_name("killed.db")
    delete(copy, "", "-wal", "-shm")
    for suffix in ("", "-wal"):
        with contextlib.suppress(FileNotFoundError):
            shutil.copy(f"{store}{suffix}", f"{copy}{suffix}")
    return copy
