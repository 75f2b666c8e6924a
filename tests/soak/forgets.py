"""`Stop` ends a run at once while half of a large store is being erased."""

import asyncio
import contextlib
import mmap
import sqlite3
import time

from loopl_actors import Agent, AgentResult, Done, Forget, Message, Prompt, Refused, events
from loopl_actors.protocol import records
from loopl_actors.storage import open_store
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import Figure, Inbox, obey
from tests.soak.stops import LIMIT_MS, Timed, p99

TURNS, AT_ONCE = 5, 100


def turn(name, number, size):
    run_id, text = f"run-{number}", f"{name} ".ljust(size // 3, ".")
    writes = (
        records.AddRun(records.RunSpec(run_id, text)),
        records.AddMessage(run_id, Message("user", text)),
        records.AddMessage(run_id, Message("assistant", text)),
        records.EndRun(run_id, AgentResult("answered")),
        records.SaveWindowState((), records.TokenEstimate()),
    )
    return records.Batch(name, number + 1, time.time(), writes)


def fill(path, names, size):
    """Conversations take turns, so that those that go share their pages with those that stay."""
    with contextlib.closing(open_store(path)) as store:
        for first in range(0, len(names), AT_ONCE):
            some = names[first : first + AT_ONCE]
            store.commit([turn(name, n, size // TURNS) for n in range(TURNS) for name in some])


async def waiting() -> None:
    """Wait."""
    await asyncio.Event().wait()


def stop_ms(agent):
    agent.supervisor.tell(Prompt("call waiting", reply_to=(inbox := Timed())))
    inbox.take(events.ToolStarted)
    time.sleep(0.002)  # Or every stop would come at the same point of a step.
    return inbox.end_ms(agent.stop)


def check(folder, forgotten=10_000, megabytes=1_000):
    path, answers, times = folder / "agent.db", Inbox(), []
    names = [f"{fate}-{number}" for number in range(forgotten) for fate in ("GONE", "KEPT")]
    fill(path, names, megabytes * 10**6 // len(names))
    size = path.stat().st_size
    with Agent(ScriptedModel(obey), tools=[waiting], store=path) as agent:
        stop_ms(agent)
        began = time.monotonic()
        agent.supervisor.tell(Forget(names[0], answers, more=names[2::2]))
        while not (times and answers.seen):
            times.append(stop_ms(agent))
        took = time.monotonic() - began
        assert isinstance(answers.take(Done | Refused), Done), answers.seen
        assert {info.conversation for info in agent.conversations()} == {"default", *names[1::2]}
        for name in (path, f"{path}-wal"):
            with open(name, "rb") as file, contextlib.suppress(ValueError):  # If it is empty.
                assert mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ).find(b"GONE") == -1
    with contextlib.closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA integrity_check").fetchall() == [("ok",)]
    return [
        Figure("MB in the store", size / 1e6),
        Figure("conversations forgotten, of twice as many", forgotten),
        Figure("seconds that it took", took),
        Figure("stops meanwhile, each with its sync", len(times)),
        Figure("p99 ms of a stop", p99(times), LIMIT_MS),
        Figure("most ms of a stop", max(times)),
    ]
