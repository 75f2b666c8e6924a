"""Run the benchmarks, print their tables, and save those, a chart and every answer."""

import argparse
import compileall
import json
import os
import platform
from importlib.metadata import version
from pathlib import Path

from benchmarks import accuracy, bfcl, calls, levers, loop, recall, report, search, speed, work
from benchmarks.features import timing
from benchmarks.measure import ROOT
from benchmarks.peer import server_binary
from benchmarks.workloads import WORKLOADS
from model_worker.weights import resolve
from tests.support.llama_source import CACHE

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

REPORTS = {
    "loop": lambda options: loop.report(options.scale),
    "calls": lambda options: calls.report(options.gguf, options.scale),
    "tasks": lambda options: work.tasks("tasks", options),
    "held-out": lambda options: work.tasks("held-out", options),
    "leaderboard": work.leaderboard,
    "accuracy": accuracy.report,
    "recall": recall.report,
    "search": lambda options: search.report(options.scale),
    "features": lambda options: timing.report(options.scale),
}


def option(text: str) -> tuple[str, object]:
    name, _, value = text.partition("=")
    return name, json.loads(value)


def parse() -> argparse.Namespace:
    known = [*WORKLOADS, *REPORTS]
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", help=f"any of speed, {', '.join(known)}; all by default")
    add("--sides", nargs="+", choices=report.SIDES, default=list(report.SIDES))
    add("--scale", type=float, default=1.0, help="how much of each workload to run")
    add("--seed", type=int, help="that of the results in --out, or else a new one")
    add("--runs", type=int, default=3, help="of the timed workloads, each on other inputs")
    add("--off", nargs="+", choices=levers.LEVERS, default=[], help="levers of ours to switch off")
    add("--option", nargs="+", type=option, default=[], help="for LocalModel, each as NAME=JSON")
    add("--peer-flags", default="", help="more flags for the tuned peer's llama-server")
    add("--threads", type=int, default=min(os.cpu_count() or 1, 4), help="for both sides")
    add("--model", default=MODEL, help="SmolLM2 or SmolLM3, in any size or quantisation")
    add("--split", choices=bfcl.SPLITS, default="report", help="which of the leaderboard's rows")
    add("--out", type=Path, default=CACHE / "bench", help="the folder for the results")
    options = parser.parse_args()
    if unknown := set(options.names) - {"speed", *known}:
        parser.error(f"no benchmark is called {min(unknown)!r}; choose from {', '.join(known)}")
    if options.scale <= 0 or options.threads < 1:
        parser.error("--scale must be above 0, and --threads at least 1")
    chosen = {*options.names, *(WORKLOADS if "speed" in options.names else ())}
    options.names = [name for name in known if name in chosen or not chosen]
    return options


def main() -> None:
    options = parse()
    for package in ("loopl_actors", "model_worker", "benchmarks"):
        compileall.compile_dir(ROOT / package, quiet=1)  # As pip did for the peers.
    if options.names == ["features"]:  # It needs no model and no peer.
        print(timing.report(options.scale), end="")
        return
    options.gguf = resolve(options.model, lambda progress: None)
    options.out.mkdir(parents=True, exist_ok=True)
    if timed := [name for name in options.names if name in WORKLOADS]:
        options.seed = speed.settle_seed(options)
    if options.sides != ["ours"]:
        server_binary()
    with options.gguf.open("rb") as file:  # So that the first side does not pay for the disk.
        while file.read(1 << 24):
            pass
    print(
        f"{options.gguf.name}, llama-cpp-python {version('llama-cpp-python')}, {options.threads} "
        f"threads, {platform.system()} {platform.machine()}, scale {options.scale:g}"
        f"{f', seed {options.seed}' if timed else ''}\n"
    )

    def publish(name: str, tables: str) -> None:
        (options.out / f"{name}.md").write_text(tables)
        print(f"## {name}\n\n{tables.rstrip()}\n", flush=True)

    if timed:
        publish("speed", speed.run(timed, options))
    for name in options.names:
        if name in REPORTS:
            publish(name, REPORTS[name](options))


if __name__ == "__main__":
    main()
