"""Run one workload on one side, in fresh processes and an empty folder, and check its answers."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace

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
    seconds: float
    prefilled: int
    generated: int
    peak_bytes: int
    passed: list[bool]
    replies: list[Reply]


def measure(work: Workload, gguf: Path, threads: int, peer: Tuning | None) -> Measurement:
    """Our side when `peer` is None; else Strands with those settings."""
    setup = [("main" if work.cold else "warm-up", task.prompt) for task in work.setup]
    together = work.shape == "one conversation"
    plan = replace(
        side_plan(gguf, threads, peer),
        context=work.context,
        max_tokens=work.max_tokens,
        kit=work.kit,
        warm_up=[] if work.cold else setup,
        prompts=[("main" if together else f"c{n}", t.prompt) for n, t in enumerate(work.tasks)],
        at_once=work.shape == "at once",
        durable=work.cold and bool(setup),
    )
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "files").mkdir()
        for file, text in work.files.items():
            (folder / "files" / file).write_text(text)
        if plan.durable:
            run_host(replace(plan, prompts=setup), folder)
        launched = time.monotonic()
        outcome = run_host(plan, folder)
        edited = all(
            (folder / "files" / file).read_text().strip() == text.strip()
            for file, text in work.edited.items()
        )
    checks = zip(work.tasks, outcome.replies, strict=True)
    passed = [task.passed(reply.answer, reply.calls) for task, reply in checks]
    passed[-1] &= edited
    return Measurement(
        seconds=outcome.ended - (launched if work.cold else outcome.began),
        prefilled=outcome.prefilled,
        generated=outcome.generated,
        peak_bytes=outcome.peak_bytes,
        passed=passed,
        replies=outcome.replies,
    )


def side_plan(gguf: Path, threads: int, peer: Tuning | None) -> Plan:
    """A plan with no work yet: for our side when `peer` is None, or else for Strands."""
    if peer is None:
        return Plan("benchmarks.side_ours", str(gguf), threads)
    tuning = replace(peer, flags=(*template_flags(gguf), *peer.flags))
    return Plan("benchmarks.side_strands", str(gguf), threads, tuning)


def run_host(plan: Plan, folder: Path) -> Outcome:
    output = subprocess.check_output(
        [sys.executable, "-m", "benchmarks.host"],
        input=msgspec.json.encode(plan),
        cwd=folder,
        env=ENVIRONMENT | {"LOOPL_CACHE": str(folder / "cache")},
    )
    return msgspec.json.decode(output, type=Outcome)
