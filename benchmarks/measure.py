"""Run one workload on one side, in fresh processes, and check its answers."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import msgspec
import psutil
from msgspec.structs import replace

from benchmarks import levers
from benchmarks.peer import template_flags
from benchmarks.plan import Outcome, Plan, Reply, Tuning
from benchmarks.workloads import Workload

ROOT = Path(__file__).parents[1]
# The peers would otherwise call home.
ENVIRONMENT = os.environ | {
    "PYTHONPATH": str(ROOT),
    "AGNO_TELEMETRY": "false",
    "AWS_EC2_METADATA_DISABLED": "true",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "NO_PROXY": "127.0.0.1",
}


class Measurement(msgspec.Struct, frozen=True):
    """A task is `attempted` if it ended in an answer and, where it has tools, called one."""

    seconds: float
    prefilled: int
    generated: int
    peak_bytes: int
    peak_unmapped_bytes: int
    attempted: list[bool]
    passed: list[bool]
    replies: list[Reply]


def measure(
    work: Workload,
    gguf: Path,
    threads: int,
    peer: Tuning | None,
    folder: Path | None = None,
    options: Mapping[str, Any] = {},
    levers_off: Sequence[str] = (),
) -> Measurement:
    """Our side when `peer` is None; else Strands with those settings.

    It works in `folder`, or else in a new one. `options` and `levers_off` change our side.
    """
    plan = replace(
        side_plan(gguf, threads, peer),
        options=dict(options),
        context=work.context,
        max_tokens=work.max_tokens,
        kit=work.kit,
        files=work.files,
        warm_up=work.warm_up,
        background=work.background,
        prompts=[task.step for task in work.tasks],
        at_once=work.at_once,
        pause=work.pause,
    )
    with nullcontext(folder) if folder else tempfile.TemporaryDirectory() as place:
        launched = time.monotonic()
        outcome = run_host(plan, Path(place), **levers.environment(levers_off, ROOT))
    replies = outcome.replies
    starting = 0 if work.warm_up else outcome.began - launched
    return Measurement(
        seconds=starting + (max if work.at_once else sum)(reply.seconds for reply in replies),
        prefilled=outcome.prefilled,
        generated=outcome.generated,
        peak_bytes=outcome.peak_bytes,
        peak_unmapped_bytes=outcome.peak_unmapped_bytes,
        attempted=[bool(r.answer.strip() and (r.calls or work.kit == "none")) for r in replies],
        passed=[
            task.passed(r.answer, r.calls) for task, r in zip(work.tasks, replies, strict=True)
        ],
        replies=replies,
    )


def side_plan(gguf: Path, threads: int, peer: Tuning | None) -> Plan:
    """A plan with no work yet: for our side when `peer` is None, or else for Strands."""
    if peer is None:
        return Plan("benchmarks.side_ours", str(gguf), threads)
    tuning = replace(peer, flags=(*template_flags(gguf), *peer.flags))
    return Plan("benchmarks.side_strands", str(gguf), threads, tuning)


def run_host(plan: Plan, folder: Path, **environment: str) -> Outcome:
    """`folder / "cache"` stands in for the user's cache folder."""
    (folder / "cache").mkdir(exist_ok=True)
    environment |= {"LOOPL_CACHE": str(folder / "cache")}
    (folder / "plan.json").write_bytes(msgspec.json.encode(plan))
    command, peak = [sys.executable, "-m", "benchmarks.host"], 0
    with (folder / "plan.json").open() as given, (folder / "outcome.json").open("w") as taken:
        host = subprocess.Popen(
            command, stdin=given, stdout=taken, cwd=folder, env=ENVIRONMENT | environment
        )
    with host:
        while host.poll() is None:
            peak = max(peak, unmapped_bytes(host.pid))
            time.sleep(0.5)
    if host.returncode:
        raise subprocess.CalledProcessError(host.returncode, command)
    outcome = msgspec.json.decode((folder / "outcome.json").read_bytes(), type=Outcome)
    return replace(outcome, peak_unmapped_bytes=peak)


def unmapped_bytes(pid: int) -> int:
    """What a process and its children have resident, less mapped files, which only Linux tells."""
    try:
        process = psutil.Process(pid)
        sizes = [each.memory_info() for each in (process, *process.children())]
    except psutil.NoSuchProcess:
        return 0
    return sum(size.rss - getattr(size, "shared", 0) for size in sizes)
