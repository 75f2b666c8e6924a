"""What a search takes in a long conversation, and what indexing adds to a cycle."""

import contextlib
import itertools
import random
import statistics
import tempfile
import time
from pathlib import Path

from benchmarks.report import table
from loopl_actors import Agent, AgentConfig, Message, ToolUse, recall
from loopl_actors.protocol import records, search
from loopl_actors.storage import open_store
from loopl_actors.testing import ScriptedModel

MESSAGES, CYCLES, RUNS = 100_000, 600, 5
RANKS = range(1, 30_000)
# Zipf's law, as in real text.
FREQUENCIES = list(itertools.accumulate(1 / rank for rank in RANKS))


def prose(rng, words):
    return " ".join(f"w{rank}" for rank in rng.choices(RANKS, cum_weights=FREQUENCIES, k=words))


def timed(work):
    """Milliseconds of the processor and of the clock."""
    cpu, wall = time.process_time(), time.perf_counter()
    work()
    return (time.process_time() - cpu) * 1000, (time.perf_counter() - wall) * 1000


def searches(path, count):
    rng = random.Random(0)
    writes = (records.AddMessage("run", Message("user", prose(rng, 20))) for _ in range(count))
    with contextlib.closing(open_store(path)) as store:
        store.commit([records.Batch("long", 1, 0, tuple(writes))])
        update = store.update(search.IndexHistory("long"))
        yield f"Index {count:,} messages that never were", timed(lambda: list(update))
        for words in (3, 10, 40):
            queries = [
                search.Search(search.history_of("long"), prose(rng, words)) for _ in range(20)
            ]
            times = [timed(lambda query=query: store.read_concurrently(query)) for query in queries]
            yield f"Search them for {words} words, the slowest of 20", max(times)


def cycle(path, tools, chars):
    """One cycle of a long run, whose results have about `chars` characters."""
    rng = random.Random(0)
    pages = iter([prose(rng, chars // 5) for _ in range(CYCLES)])

    def read(page: int):
        return next(pages)

    script = [*(ToolUse("read", {"page": page}) for page in range(CYCLES)), "Done."]
    config = AgentConfig(loop_detector=None)
    with Agent(ScriptedModel(script), tools=[read, *tools], store=path, config=config) as agent:
        return [each / CYCLES for each in timed(lambda: agent("Read on."))]


def report(scale):
    with tempfile.TemporaryDirectory() as folder:
        paths = (Path(folder, f"{number}.db") for number in itertools.count())
        rows = list(searches(next(paths), round(MESSAGES * scale)))
        for chars in (100, 1000):
            runs = [[cycle(next(paths), t, chars) for t in ([], [recall])] for _ in range(RUNS)]
            for name, times in zip(("without", "with"), zip(*runs, strict=True), strict=True):
                medians = map(statistics.median, zip(*times, strict=True))
                rows.append(
                    (f"A cycle with a result of {chars} characters, {name} `recall`", medians)
                )
    cells = [[name, *(f"{each:,.2f}" for each in times)] for name, times in rows]
    return table(["Milliseconds", "Processor", "Clock"], cells)
