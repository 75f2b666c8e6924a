"""Any number of waiting runs and schedules cost next to no memory or time, also after a restart."""

import gc
import queue
import statistics
import sys
import time

from loopl_actors import Agent, Deferred, Prompt, Schedule, events
from loopl_actors.testing import ScriptedModel
from tests.soak.kit import PATIENCE_S, Figure, obey, python, resident_mb, until_parked

AT_ONCE, FEW = 50, 10


def build() -> Deferred:
    """Start a build."""
    return Deferred()


class Signals(queue.SimpleQueue):
    def tell(self, event):
        if isinstance(event, events.ResultNeeded | events.Terminal):
            self.put(event)

    def take(self, kind):
        event = self.get(timeout=PATIENCE_S)
        assert isinstance(event, kind), event
        return event


class Daemon(Agent):
    def __init__(self, store):
        super().__init__(ScriptedModel(obey), tools=[build], store=store)
        self.signals = Signals()
        self.subscribe(self.signals)

    def start_runs(self, names):
        """Returns the ids of the last few calls."""
        for first in range(0, len(names), AT_ONCE):
            for number in (some := names[first : first + AT_ONCE]):
                self.supervisor.tell(Prompt("call build", f"customer-{number}"))
            calls = [self.signals.take(events.ResultNeeded).tool_use_id for _ in some]
        until_parked(self)
        return calls[-FEW:]

    def add_schedules(self, count):
        for number in range(count):
            self.supervisor.tell(Schedule("Check in.", f"reader-{number}", every=86_400 + number))
            if number % AT_ONCE == 0:
                self.schedules("nobody")  # It waits for the earlier ones to be stored.
        self.schedules("nobody")

    def cost_of_deliver(self, rounds):
        """The median CPU time from a `Deliver` to its run's end, in ms."""
        costs = []
        for number in range(1, rounds + 1):
            for call in self.start_runs(range(-FEW * number - FEW, -FEW * number)):
                began = time.process_time()
                assert self.deliver(call, "green") == "applied"
                assert self.signals.take(events.Terminal).result.text == "green"
                costs.append(time.process_time() - began)
        return statistics.median(costs) * 1000

    def shutdown(self, drain=0):
        self.unsubscribe(self.signals)
        super().shutdown(drain)


def memory():
    gc.collect()
    return resident_mb()


def resume(store, runs, schedules):
    """In a new process: print what it costs to open the store and to resume its runs."""
    with Daemon(f"{store}.warm-up") as agent:
        agent.start_runs(range(AT_ONCE))
    before, began = memory(), time.process_time()
    with Daemon(store) as agent:
        assert agent.status().dormant == int(runs) + int(schedules)
        agent.resume(wait=False)
        for _ in range(int(runs)):
            agent.signals.take(events.ResultNeeded)
        until_parked(agent)
        assert (agent.status().running, agent.status().dormant) == (int(runs), 0)
        print(memory() - before, time.process_time() - began)


def check(folder, runs=100_000, schedules=100_000, rounds=10, idle_s=10):
    with Daemon(store := folder / "agent.db") as agent:
        among_few = agent.cost_of_deliver(rounds)
        before = memory()
        agent.add_schedules(schedules)
        agent.start_runs(range(runs))
        growth, began = memory() - before, time.process_time()
        time.sleep(idle_s)
        idle = time.process_time() - began
        among_many = agent.cost_of_deliver(rounds)
        assert agent.status().states == {"RunningTools": runs}
    with python("tests.soak.waiting", store, runs, schedules) as process:
        resumed, seconds = map(float, process.stdout.read().split())
    return [
        Figure("waiting runs", runs),
        Figure("schedules", schedules),
        Figure("MB of growth", growth, 20),
        Figure("MB of growth after a restart and Resume", resumed, 20),
        Figure("CPU seconds of that Resume", seconds),
        Figure("percent of a core while idle", 100 * idle / (idle_s or 1), 1),
        Figure(f"CPU ms from Deliver to the run's end, among {FEW}", among_few),
        Figure("the same among all of them", among_many, 1.5 * among_few),
    ]


if __name__ == "__main__":
    resume(*sys.argv[1:])
