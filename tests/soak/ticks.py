"""A daemon with schedules, deferred calls and tools that keep state is killed again and again.

Its tools and its promises go to a log outside the process, which the store is then held to.
"""

import itertools
import multiprocessing
import random
import signal
import time
from collections import Counter, defaultdict

from loopl_actors import Agent, Deferred, ToolContext, ToolUse, events, tool
from loopl_actors.cycle.tool_call import MAX_ATTEMPTS
from loopl_actors.protocol.content import history_fault
from loopl_actors.testing import ScriptedModel
from tests.soak.daemon import die_at_commit
from tests.soak.kit import PATIENCE_S, Figure, until

INTERVALS = {"north": 0.03, "south": 0.05, "west": 0.08}
UNCERTAIN = "may or may not have run"


class Log:
    """Lines of a kind and a key, each in one write. It is also the daemon's subscriber."""

    def __init__(self, folder):
        self._path = folder / "log"

    def add(self, kind, key):
        with self._path.open("a") as file:
            file.write(f"{kind} {key}\n")

    def tell(self, event):
        if isinstance(event, events.Accepted):
            self.add("accepted", event.run_id)

    def read(self):
        kinds = defaultdict(Counter)
        for kind, key in map(str.split, self._path.read_text().splitlines()):
            kinds[kind][key] += 1
        return kinds


def script(request):
    answered = request.messages[-1].tool_results
    return "Done." if answered else [ToolUse(name) for name in ("count", "fetch", "build")]


def start(folder):
    log = Log(folder)

    def work(name, ctx):
        log.add(name, ctx.run_id)
        ctx.state[name] = ctx.state.get(name, 0) + 1
        time.sleep(0.002)  # Time in which to die with the work done and its result unrecorded.

    def count(ctx: ToolContext) -> None:
        """Do something that cannot be undone."""
        work("count", ctx)

    @tool(idempotent=True)
    def fetch(ctx: ToolContext) -> None:
        """Do something that may be repeated."""
        work("fetch", ctx)

    def build(ctx: ToolContext) -> Deferred:
        """Start something whose result comes later."""
        work("build", ctx)
        return Deferred(timeout=86_400)

    agent = Agent(ScriptedModel(script), tools=[count, fetch, build], store=folder / "agent.db")
    agent.subscribe(log)
    return agent, log


def deliver(agent, log):
    for call in agent.pending():
        if agent.deliver(call.tool_use_id, f"built {call.tool_use_id}") == "applied":
            log.add("applied", call.tool_use_id)


def live(folder, life, resend, commit, started):
    """The daemon. Each life adds a schedule for one moment, which may fall in a later life."""
    if commit:
        die_at_commit(*commit)
    agent, log = start(folder)
    started.release()
    agent.resume(wait=False)
    for name, every in INTERVALS.items() if resend else ():
        agent.schedule("Work.", conversation=name, schedule_id=name, every=every)
    name = f"once-{life}"
    agent.schedule("Work.", conversation=name, schedule_id=name, at=time.time() + life % 4 / 20)
    log.add("scheduled", name)
    while True:
        deliver(agent, log)
        time.sleep(0.005)


def kill_again_and_again(folder, kills):
    chance, processes = random.Random(3), multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload([__name__])
    for life in range(kills):
        commit = (chance.randint(1, 40), chance.random() < 0.5) if life % 2 else None
        plan = folder, life, life < 2 or chance.random() < 0.5, commit
        started = processes.Semaphore(0)
        daemon = processes.Process(target=live, args=(*plan, started), daemon=True)
        daemon.start()
        assert started.acquire(timeout=PATIENCE_S)
        daemon.join(PATIENCE_S if commit else chance.uniform(0.01, 0.25))
        daemon.kill()
        daemon.join()
        assert daemon.exitcode == -signal.SIGKILL
        Log(folder).add("killed", time.time())


def audit(agent, logged):
    """Returns the counts of runs, of calls reported as uncertain, and of idempotent ones too."""
    runs, uncertain, given_up, delivered = agent.runs(), 0, 0, set()
    ids = Counter(run.run_id for run in runs)
    assert {run.result.text for run in runs} == {"Done."} and logged[
        "accepted"
    ].keys() <= ids.keys()
    for kind in ("count", "build"):
        assert max(logged[kind].values()) == 1, "a tick or a tool ran twice"
    ticks = Counter(run.conversation for run in runs)
    assert all(ticks[name] == 1 for name in logged["scheduled"]), "a tick was lost or repeated"
    for name in ticks:
        history = agent.history(name)
        assert history_fault(history) is None
        assert sum(message.text == "Work." for message in history) == ticks[name]
        tools = {use.id: use.name for message in history for use in message.tool_uses}
        succeeded = Counter()
        for result in itertools.chain(*(message.tool_results for message in history)):
            assert result.status == "success" or UNCERTAIN in result.content, result
            uncertain += UNCERTAIN in result.content
            succeeded[tools[result.tool_use_id]] += result.status == "success"
            if result.content == f"built {result.tool_use_id}":
                delivered.add(result.tool_use_id)
        # An idempotent call is given up only after so many deaths.
        deaths = (
            sum(run.created < float(kill) < run.ended for kill in logged["killed"])
            for run in runs
            if run.conversation == name
        )
        excused = sum(count >= MAX_ATTEMPTS for count in deaths)
        assert succeeded["fetch"] >= ticks[name] - excused, "an idempotent tool was not run again"
        given_up += ticks[name] - succeeded["fetch"]
        assert Counter(agent.state(name)) == succeeded, "a state and its results differ"
    assert logged["applied"].keys() <= delivered, "a result that was applied is lost"
    assert max(logged["applied"].values()) == 1, "a result was applied twice"
    return len(runs), uncertain, given_up


def check(folder, kills=300):
    kill_again_and_again(folder, kills)
    agent, log = start(folder)

    def settled():
        deliver(agent, log)
        return not agent.schedules() and all(run.result for run in agent.runs())

    with agent:
        for name in INTERVALS:
            agent.unschedule(name)
        agent.resume(wait=False)
        until(settled)
        runs, uncertain, given_up = audit(agent, logged := log.read())
    return [
        Figure("kills, half at a random moment and half at a commit", kills),
        Figure("ticks, none run twice", runs),
        Figure("schedules for one moment, each run once", len(logged["scheduled"])),
        Figure("side effects, none repeated", logged["count"].total() + logged["build"].total()),
        Figure(
            "idempotent calls that were run again", logged["fetch"].total() - len(logged["fetch"])
        ),
        Figure("results applied, none lost", len(logged["applied"])),
        Figure(f'calls reported as "{UNCERTAIN}"', uncertain),
        Figure(f"of them idempotent, given up after {MAX_ATTEMPTS} deaths", given_up),
    ]
