"""Time one loop in a process of its own, and print the seconds of each run."""

import importlib
import json
import sys
import tempfile
import time

name, repeats, cycles, options = json.loads(sys.argv[1])
module, on_disk = importlib.import_module(f"benchmarks.loops.{name}"), options.pop("store", False)
for url in options.pop("databases", [None] * repeats):
    with tempfile.TemporaryDirectory() as folder:
        run = module.prepare(cycles, store=f"{folder}/agent.db" if on_disk else url, **options)
        started = time.perf_counter()
        succeeded = run()
        print(time.perf_counter() - started, time.monotonic(), flush=True)
        assert succeeded == cycles
        getattr(run, "close", lambda: None)()
