"""Run the benchmarks, print their tables, and save those, a chart and every answer."""

import argparse
import compileall
import os
import platform
import random
import sys
from importlib.metadata import version
from pathlib import Path

import msgspec

from benchmarks import accuracy, bfcl, calls, loop, report, work
from benchmarks.measure import ROOT, Measurement, measure
from benchmarks.peer import server_binary
from benchmarks.plan import Tuning
from benchmarks.tuning import TUNED
from benchmarks.workloads import WORKLOADS, Workload
from model_worker.weights import resolve
from tests.support.llama_source import CACHE

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"


def run(name: str, workload: Workload, side: str, options: argparse.Namespace) -> Measurement:
    peer = None if side == "ours" else TUNED[name] if side == "tuned" else Tuning()
    result = measure(workload, options.gguf, options.threads, peer)
    print(f"{name}, {side}: {result.seconds:.1f} s", file=sys.stderr)
    return result


def speed(names: list[str], options: argparse.Namespace) -> str:
    results: report.Results = {}
    for name in names:
        workload = WORKLOADS[name](random.Random(f"{options.seed} {name}"), options.scale)
        results[name] = {side: run(name, workload, side, options) for side in options.sides}
        (options.out / "speed.json").write_bytes(msgspec.json.encode(results))
    (options.out / "speed.svg").write_text(report.chart(results))
    return f"{report.ratios(results)}\n{report.details(results)}"


REPORTS = {
    "loop": lambda options: loop.report(options.scale),
    "calls": lambda options: calls.report(options.gguf, options.scale),
    "tasks": lambda options: work.tasks("tasks", options),
    "held-out": lambda options: work.tasks("held-out", options),
    "leaderboard": work.leaderboard,
    "accuracy": accuracy.report,
}


def parse() -> argparse.Namespace:
    known = [*WORKLOADS, *REPORTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of speed, {', '.join(known)}; all by default")
    add("--sides", nargs="+", choices=report.SIDES, default=list(report.SIDES))
    add("--scale", type=float, default=1.0, help="the share of each workload to run, up to 1")
    add("--seed", type=int, default=random.randrange(10**6), help="a new one by default")
    add("--threads", type=int, default=min(os.cpu_count() or 1, 4), help="for both sides")
    add("--model", default=MODEL, help="SmolLM2 or SmolLM3, in any size or quantisation")
    add("--split", choices=bfcl.SPLITS, default="report", help="which of the leaderboard's rows")
    add("--out", type=Path, default=CACHE / "bench", help="the folder for the results")
    options = parser.parse_args()
    if unknown := set(options.names) - {"speed", *known}:
        parser.error(f"no benchmark is called {min(unknown)!r}; choose from {', '.join(known)}")
    if not 0 < options.scale <= 1 or options.threads < 1:
        parser.error("--scale must be above 0 and at most 1, and --threads at least 1")
    chosen = {*options.names, *(WORKLOADS if "speed" in options.names else ())}
    options.names = [name for name in known if name in chosen or not chosen]
    return options


def main() -> None:
    options = parse()
    options.gguf = resolve(options.model, lambda progress: None)
    options.out.mkdir(parents=True, exist_ok=True)
    for package in ("loopl_actors", "model_worker", "benchmarks"):
        compileall.compile_dir(ROOT / package, quiet=1)  # As pip did for the peers.
    if options.sides != ["ours"]:
        server_binary()
    with options.gguf.open("rb") as file:  # So that the first side does not pay for the disk.
        while file.read(1 << 24):
            pass
    print(
        f"{options.gguf.name}, llama-cpp-python {version('llama-cpp-python')}, {options.threads} "
        f"threads, {platform.system()} {platform.machine()}, seed {options.seed}, "
        f"scale {options.scale:g}\n"
    )

    def publish(name: str, tables: str) -> None:
        (options.out / f"{name}.md").write_text(tables)
        print(f"## {name}\n\n{tables.rstrip()}\n", flush=True)

    if timed := [name for name in options.names if name in WORKLOADS]:
        publish("speed", speed(timed, options))
    for name in options.names:
        if name in REPORTS:
            publish(name, REPORTS[name](options))


if __name__ == "__main__":
    main()
