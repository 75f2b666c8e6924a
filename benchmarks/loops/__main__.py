"""Time one loop in a process of its own, and print the seconds of each run."""

import importlib
import json
import sys
import tempfile
import time


def measure(run, **options):
    started = time.perf_counter()
    succeeded = run(**options)
    print(time.perf_counter() - started, time.monotonic(), flush=True)
    assert succeeded == cycles


name, repeats, cycles, options = json.loads(sys.argv[1])
module, on_disk = importlib.import_module(f"benchmarks.loops.{name}"), options.pop("store", False)
if url := options.get("url"):
    run = module.prepare(cycles, store=url)
    for number in range(repeats):
        measure(run, conversation=str(number))
    run.close()
else:
    for _ in range(repeats):
        with tempfile.TemporaryDirectory() as folder:
            run = module.prepare(cycles, store=f"{folder}/agent.db" if on_disk else None, **options)
            measure(run)
            getattr(run, "close", lambda: None)()
