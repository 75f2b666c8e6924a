"""Run the timed workloads that have no result yet, and report on all that have one.

Each result is a file, so the work can be stopped, resumed and done in parts.
"""

import argparse
import json
import random
import shutil
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path
from urllib.parse import quote, unquote

import msgspec
from msgspec.structs import replace

from benchmarks import report
from benchmarks.measure import Measurement, measure
from benchmarks.plan import Tuning
from benchmarks.tuning import TUNED
from benchmarks.workloads import WORKLOADS


def settle_seed(options: argparse.Namespace) -> int:
    """The seed of the results in the folder. Exits if they were made with other settings."""
    path = options.out / "speed-settings.json"
    kept = json.loads(path.read_text()) if path.exists() else None
    seed = (kept or {"seed": random.randrange(10**6)})["seed"]
    wanted = {"model": options.gguf.name, "threads": options.threads, "scale": options.scale}
    wanted["seed"] = seed if options.seed is None else options.seed
    if kept and kept != wanted:
        sys.exit(f"{options.out} has results for {kept}; use those settings, or another --out")
    path.write_text(json.dumps(wanted))
    return wanted["seed"]


def label(side: str, options: argparse.Namespace) -> str:
    """A side's name, and whatever has been changed about it."""
    changes = {
        "ours": [*(f"without {lever}" for lever in sorted(options.off))]
        + [f"{name}={json.dumps(value)}" for name, value in sorted(options.option)],
        "tuned": options.peer_flags.split(),
    }
    return " ".join([side, *changes.get(side, ())])


def time_one(
    name: str, side: str, number: int, scratch: Path, options: argparse.Namespace
) -> Measurement:
    """`scratch` lasts for the run, and keeps what each side's `cold` left in its cache."""
    work = WORKLOADS[name](f"{options.seed} {number}", options.scale)
    tuned = replace(TUNED[name], flags=(*TUNED[name].flags, *options.peer_flags.split()))
    peer = {"ours": None, "default": Tuning(), "tuned": tuned}[side]
    changes = (dict(options.option), options.off) if side == "ours" else ()
    with tempfile.TemporaryDirectory(dir=scratch) as place:
        cache, left = Path(place, "cache"), scratch / side
        if work.after_cold:
            if not left.exists():
                time_one("cold", side, number, scratch, options)
            shutil.copytree(left, cache)
        result = measure(work, options.gguf, options.threads, peer, Path(place), *changes)
        if name == "cold":
            cache.rename(left)
    return result


def run(names: list[str], options: argparse.Namespace) -> str:
    """The sides take turns, so that a drift in the machine's speed falls on them alike."""
    folder, failed = options.out / "speed", []
    for number in range(1, options.runs + 1):
        with tempfile.TemporaryDirectory() as scratch:
            for name, side in product(names, options.sides):
                path = folder / name / quote(label(side, options), " =") / f"{number}.json"
                if path.exists():
                    continue
                heading = f"run {number}, {name}, {label(side, options)}"
                try:
                    result = time_one(name, side, number, Path(scratch), options)
                except subprocess.CalledProcessError:
                    failed.append(f"\nFailed, and so left out: {heading}.\n")
                    continue
                path.parent.mkdir(parents=True, exist_ok=True)
                path.with_suffix(".part").write_bytes(msgspec.json.encode(result))
                path.with_suffix(".part").replace(path)
                print(f"{heading}: {result.seconds:.1f} s", file=sys.stderr)
    results = saved(folder)
    (options.out / "speed.svg").write_text(report.chart(results))
    return report.tables(results) + "".join(failed)


def saved(folder: Path) -> report.Results:
    results: report.Results = {}
    for name in WORKLOADS:
        for path in sorted(folder.glob(f"{name}/*/*.json")):
            runs = results.setdefault(name, {}).setdefault(unquote(path.parent.name), {})
            runs[int(path.stem)] = msgspec.json.decode(path.read_bytes(), type=Measurement)
    return results
