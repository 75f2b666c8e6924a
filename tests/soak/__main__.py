"""`python -m tests.soak [NAME ...]` runs checks at full size, and judges their figures."""

import importlib
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKS = (
    "crashes",
    "children",
    "worker",
    "stops",
    "scale",
    "inputs",
    "senders",
    "forgets",
    "images",
    "waiting",
    "year",
    "ticks",
    "replicas",
)
# These need Ollama and a build of llama-server, SmolLM3, a model that can see, and half an hour.
ON_REQUEST = ("servers", "unattended", "vision", "million")


def run(name):
    """Whether the figures are within their limits. A broken promise raises."""
    check, began = importlib.import_module(f"tests.soak.{name}").check, time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        figures = check(Path(folder))
    print(f"{name}, in {time.monotonic() - began:.0f} s")
    missed = [each for each in figures if each.limit is not None and each.value >= each.limit]
    for figure in figures:
        verdict = "MISSED" if figure in missed else "ok"
        judged = "" if figure.limit is None else f"  {verdict}: must be under {figure.limit:g}"
        print(f"  {figure.name:<62}{round(figure.value, 2):>10,g}{judged}")
    return not missed


def main(names):
    if unknown := set(names) - {*CHECKS, *ON_REQUEST}:
        return (
            f"there is no check named {min(unknown)}; choose from {', '.join(CHECKS + ON_REQUEST)}"
        )
    if len(names) == 1:
        return not run(names[0])
    # A process each, so that memory that one check has freed cannot hide another's growth.
    command = [sys.executable, "-m", "tests.soak"]
    return max(abs(subprocess.call([*command, name])) for name in names or CHECKS)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
