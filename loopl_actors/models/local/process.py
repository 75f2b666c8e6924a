"""Starting and ending one worker process."""

import os
import re
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from loopl_actors.protocol.errors import ModelCrashedError

_DATABASE_LOGIN = re.compile(r"(?i)^PGPASSWORD=|postgres(ql)?://")
# Read by native libraries as they load, so they cannot be set from inside the worker.
_DEFAULTS = {
    # Waiting threads spin for microseconds and then sleep. The usual milliseconds of spinning
    # make every step wait for the system's scheduler once another process wants a core.
    "GOMP_SPINCOUNT": "1000",
    "KMP_BLOCKTIME": "1",
    # Huge pages for the weights and the cache, where glibc and the kernel offer them.
    "GLIBC_TUNABLES": "glibc.malloc.hugetlb=1",
}
_TAIL_BYTES = 2000


def _elsewhere(folder: str) -> bool:
    """Whether a folder exists, and is not the working directory, which may itself be gone."""
    try:
        return not os.path.samefile(folder, ".")
    except OSError:
        return False


def _environment() -> dict[str, str]:
    """The host's, but finding this copy of the package and nothing in the working directory."""
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    path = [entry for entry in given if _elsewhere(entry)]
    root = Path(__file__).resolve().parents[3]
    if root != Path(sysconfig.get_path("purelib")).resolve():
        path.insert(0, str(root))
    # It has no use for the store's password.
    kept = {k: v for k, v in os.environ.items() if not _DATABASE_LOGIN.search(f"{k}={v}")}
    return {**_DEFAULTS, **kept, "PYTHONPATH": os.pathsep.join(path)}


class WorkerProcess:
    """A child in its own session, joined to us by `socket`. It exits when that closes.

    Raises `ModelCrashedError` if the system has no process or descriptor to spare.
    """

    def __init__(self) -> None:
        try:
            with ExitStack() as resources:
                self._output = resources.enter_context(tempfile.TemporaryFile())
                self.socket, theirs = socket.socketpair()
                resources.enter_context(self.socket)
                self.socket.settimeout(None)
                with theirs:
                    self._child = subprocess.Popen(
                        [sys.executable, "-P", "-m", "model_worker", str(theirs.fileno())],
                        stdin=subprocess.DEVNULL,
                        stdout=self._output,
                        stderr=self._output,
                        pass_fds=[theirs.fileno()],
                        env=_environment(),
                        start_new_session=True,
                    )
                self._resources = resources.pop_all()
        except OSError as error:
            raise ModelCrashedError(f"cannot start the model worker: {error}") from error
        self.pid = self._child.pid

    @property
    def status(self) -> int | None:
        """The exit status, negative for a signal, or None while it runs."""
        return self._child.poll()

    def kill(self) -> None:
        self._child.kill()

    def end(self, grace_s: float) -> str:
        """Wait for the exit, killing after `grace_s`. Returns how it went, and its last output."""
        with suppress(subprocess.TimeoutExpired):
            self._child.wait(grace_s)
        self._child.kill()
        status = self._child.wait()
        how = (
            f"exited with status {status}"
            if status >= 0
            else f"died of signal {-status} ({signal.strsignal(-status)})"
        )
        self._output.seek(max(0, self._output.seek(0, os.SEEK_END) - _TAIL_BYTES))
        lines = self._output.read().decode(errors="replace").strip().splitlines()
        return f"{how}: {lines[-1].strip()}" if lines else how

    def close(self) -> None:
        """Release the descriptors, after `end`."""
        self._resources.close()
