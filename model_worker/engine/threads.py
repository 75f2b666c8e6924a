"""How many threads llama.cpp should use."""

import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


def default_threads() -> int:
    """One for each fast physical core that this process may use.

    Every step waits for its slowest thread, so hyperthreads, efficiency cores and threads past
    a container's quota make it slower.
    """
    if sys.platform == "linux":
        return linux_threads(os.sched_getaffinity(0), Path("/"))
    for name in ("hw.perflevel0.physicalcpu", "hw.physicalcpu"):
        with suppress(OSError, ValueError):
            return int(subprocess.run(["/usr/sbin/sysctl", "-n", name], capture_output=True).stdout)
    return os.cpu_count() or 1


def linux_threads(cpus: Iterable[int], root: Path) -> int:
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    cores = {_read(root / topology.format(cpu)) or cpu for cpu in cpus}
    groups = root / "sys/fs/cgroup"
    own = Path(_read(root / "proc/self/cgroup").rpartition("::/")[2])
    limits = [_read(groups / group / "cpu.max") for group in (own, *own.parents)]
    limits.append(" ".join(_read(groups / f"cpu/cpu.cfs_{n}_us") for n in ("quota", "period")))
    quotas = [
        int(quota) // int(period)
        for quota, _, period in (limit.partition(" ") for limit in limits)
        if quota.isdigit()
    ]
    return max(1, min([len(cores), *quotas]))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
