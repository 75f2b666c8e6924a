"""Many conversations on few threads, and many runs in memory that does not grow."""

import asyncio
import gc
import itertools
import queue
import threading
import time

from loopl_actors import Agent, Limits, Prompt, events, hook
from loopl_actors.hooks import AfterToolCallEvent
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import PATIENCE_S, Figure, descriptors, obey, resident_mb

THREADS = Limits().threads
# The three pools, the five actors, the timers, the loop for async tools and the store's channel.
MOST_THREADS = 3 * THREADS + 8


class Endings(queue.SimpleQueue):
    """Keeps nothing but the terminal events that are not yet read."""

    def tell(self, event):
        if isinstance(event, events.Terminal):
            self.put(event.result)

    def expect(self, text):
        result = self.get(timeout=PATIENCE_S)
        assert (result.outcome, result.text) == ("answered", text), result


class Host:
    """Its `gather` tool returns only when `active` runs are in it at once."""

    def __init__(self, conversations, active):
        self.active = active
        self._names = (f"user-{n}" for n in itertools.cycle(range(conversations)))
        self._gathered = asyncio.Barrier(active)
        self._pool = None

    def _fill_pool(self):
        if self._pool:
            self._pool.wait(PATIENCE_S)

    def script(self, request):
        self._fill_pool()
        return obey(request)

    def work(self) -> str:
        """Work."""
        self._fill_pool()
        return "done"

    @hook(AfterToolCallEvent)
    def watch(self, event):
        self._fill_pool()

    async def gather(self) -> str:
        """Wait for the others."""
        await self._gathered.wait()
        return "done"

    def fill_pools(self, agent):
        """Threads start on demand, so warming up has to demand them all."""
        self._pool = threading.Barrier(THREADS)
        self.run(agent, "call work", THREADS)
        self._pool = None

    def run(self, agent, text, runs):
        """Keep `active` runs going until there have been `runs`."""
        endings = Endings()
        for number in range(runs):
            if number >= self.active:
                endings.expect("done")
            agent.supervisor.tell(Prompt(text, next(self._names), endings))
        for _ in range(min(runs, self.active)):
            endings.expect("done")


def census():
    gc.collect()
    return resident_mb(), threading.active_count(), descriptors()


def seconds(function, *arguments):
    began = time.monotonic()
    function(*arguments)
    return time.monotonic() - began


def check(folder, conversations=10_000, active=1_000, runs=100_000):
    host, others = Host(conversations, active), threading.active_count()
    parts = {"tools": [host.work, host.gather], "hooks": [host], "store": folder / "agent.db"}
    with Agent(ScriptedModel(host.script), **parts) as agent:
        host.fill_pools(agent)
        host.run(agent, "call gather", conversations)
        memory, threads, files = census()
        running = seconds(host.run, agent, "call work", runs)
        after = census()
        assert agent.status().states == {}, "idle conversations stayed in memory"
        stored, size = agent.conversations(), parts["store"].stat().st_size
        names = [info.conversation for info in stored]
        forgetting = [seconds(agent.forget, *some) for some in (names[:1], names[1:101])]
    assert len(stored) == conversations
    assert sum(info.messages for info in stored) == 4 * (THREADS + conversations + runs)
    assert threads - others <= MOST_THREADS and after[1:] == (threads, files)
    return [
        Figure("conversations", conversations),
        Figure("active at once", active),
        Figure("threads, the same after the runs", threads - others),
        Figure("descriptors of the process, the same after the runs", files),
        Figure("runs after warm-up, each with a tool call and a hook", runs),
        Figure("runs a second", round(runs / running)),
        Figure("MB resident after warm-up", memory),
        Figure("MB of growth", after[0] - memory, 10),
        Figure("MB in the store", size / 1e6),
        Figure("seconds to forget one conversation", forgetting[0]),
        Figure("seconds to forget 100 at once", forgetting[1]),
    ]
