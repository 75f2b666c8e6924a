"""How many threads llama.cpp should use, and how much memory there is."""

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
    groups, limits = root / "sys/fs/cgroup", _limits(root, "cpu.max")
    limits.append(" ".join(_read(groups / f"cpu/cpu.cfs_{n}_us") for n in ("quota", "period")))
    quotas = [
        int(quota) // int(period)
        for quota, _, period in (limit.partition(" ") for limit in limits)
        if quota.isdigit()
    ]
    return max(1, min([len(cores), *quotas]))


def memory_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or its container's limit if that is less."""
    limits = _limits(root, "memory.max")
    limits.append(_read(root / "sys/fs/cgroup/memory/memory.limit_in_bytes"))
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *map(int, filter(str.isdigit, limits))])


def _limits(root: Path, name: str) -> list[str]:
    """A file of this process's control group, and of each group above it."""
    own = Path(_read(root / "proc/self/cgroup").rpartition("::/")[2])
    return [_read(root / "sys/fs/cgroup" / group / name) for group in (own, *own.parents)]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
