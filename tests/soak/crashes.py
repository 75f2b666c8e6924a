"""A daemon is killed with SIGKILL, again and again, and keeps every promise that it made."""

import itertools
import json
import random
import signal
import time

import msgspec

from loopl_actors import events
from loopl_actors.protocol import queries
from loopl_actors.storage import read_store
from tests.soak import daemon, meddling, workload
from tests.soak.kit import Figure, python

CONVERSATIONS = 12


class Client:
    """Sends prompts, remembers what it was promised, and sends again what was not accepted."""

    def __init__(self, folder):
        self.folder, self.kills = folder, 0
        self.promises, self.unaccepted = [], []
        self._numbers = itertools.count()

    def prompt(self, conversation):
        self.unaccepted.append((conversation, f"job{next(self._numbers)}"))
        return self.unaccepted[-1]

    def live(self, prompts, kill_after=None, **plan):
        """One life of the daemon. `kill_after` is lines of output, then seconds."""
        argument = json.dumps({"folder": str(self.folder), "prompts": prompts, **plan})
        with python("tests.soak.daemon", argument) as process:
            output = ""
            if kill_after:
                output = "".join(process.stdout.readline() for _ in range(kill_after[0]))
                if kill_after[0] > 10:
                    meddling.back_up(self.folder / "agent.db")
                time.sleep(kill_after[1])
                process.kill()
            output += process.stdout.read()
        assert process.returncode in (0, -signal.SIGKILL)
        # What follows the last newline was cut off by the kill.
        lines = filter(None, output.split("\n")[:-1])
        made = [msgspec.json.decode(line, type=daemon.Promise) for line in lines]
        self.promises += made
        self.verify(made)
        answered = {(event.conversation, event.run_id) for event in made}
        self.unaccepted = [prompt for prompt in self.unaccepted if prompt not in answered]
        self.kills += bool(process.returncode)
        return bool(process.returncode)

    def verify(self, promises):
        for promise in promises:
            assert_kept(self.folder / "agent.db", promise)


def assert_kept(store, promise):
    name = promise.conversation
    (run,) = read_store(store, queries.FindRuns(name, promise.run_id))
    assert not isinstance(promise, events.ForceStop), promise
    if isinstance(promise, events.Finished) and not promise.result.final:
        # A life that outlasts its own prompts suspends the resumed runs. A later one ends them.
        assert promise.result.reason == "shutdown", promise
    elif isinstance(promise, events.Finished):
        stored = read_store(store, queries.Load(name, promise.run_id, False))[1]
        assert stored == promise.result, (stored, promise)
    elif isinstance(promise, events.ToolFinished):
        history = read_store(store, queries.ReadHistory(name, run_id=promise.run_id))
        results = [result for message in history for result in message.tool_results]
        results += [call.result for call in read_store(store, queries.Load(name))[0].calls.values()]
        assert promise.result in results, promise
    else:
        assert promise.parent or run.text == promise.run_id


def kill_at_each_commit(client):
    """A new conversation each time, one commit further, until a run gets through."""
    for commit in itertools.count(1):
        for before in (True, False):
            prompt = client.prompt(f"commit-{commit}-{before}")
            if not client.live([prompt], commit=commit, before=before):
                return


def kill_at_random(client, chance):
    """Most lives resume what the last one left; in the others, new prompts wake it."""
    for _ in range(4):
        client.prompt(f"busy-{chance.randrange(CONVERSATIONS)}")
    plan = {"kill_after": (chance.randint(1, 20), chance.uniform(0, 0.01))}
    if chance.random() < 0.3:
        plan = {"commit": chance.randint(1, 30), "before": chance.random() < 0.5}
    client.live(client.unaccepted, resume=chance.random() < 0.8, **plan)


def check(folder, kills=500):
    client, chance = Client(folder), random.Random(1)
    kill_at_each_commit(client)
    swept = client.kills
    while client.kills < swept + kills:
        kill_at_random(client, chance)
    runs = read_store(folder / "agent.db", queries.FindRuns())
    names = {run.conversation for run in runs if run.run_id.startswith("job")}
    last = [client.prompt(name) for name in sorted(names)]
    assert not client.live(client.unaccepted, resume=True)
    client.verify(client.promises)

    with daemon.start(folder) as agent:
        uncertain = workload.audit(agent, folder / "effects")
        runs = {run.run_id: run for run in agent.runs(limit=None) if run.conversation in names}
        said = [message.text for name in names for message in agent.history(name)]
    assert sorted(text for text in said if text.startswith("job")) == sorted(runs)
    assert {run.result.reason for run in runs.values()} == {None}
    assert all(runs[job].result.text == f"finished {job}" for _, job in last)
    return [
        Figure("kills, before and after each commit of a run", swept),
        Figure("kills at random moments and commits, under load", kills),
        Figure("prompts accepted, none lost", len(runs)),
        Figure("side effects, none repeated", workload.effects(folder / "effects").total()),
        Figure('calls reported as "may or may not have run"', uncertain),
        Figure("conversations that went on to answer", len(last)),
    ]
