"""The process that `crashes` kills. It prints each promise as it makes it, and a blank line first.

Its argument is JSON: `folder`, whether to `resume`, the `prompts` as [conversation, run id], and
perhaps the `commit` at which it kills itself, `before` that is durable or else just after.
"""

import itertools
import json
import os
import signal
import sys
from pathlib import Path

import msgspec

from loopl_actors import Agent, Decide, Prompt, events
from loopl_actors.storage.sqlite.store import SQLiteStore
from loopl_actors.testing import ScriptedModel
from tests.soak import workload
from tests.soak.kit import Inbox

Promise = events.Accepted | events.ToolFinished | events.Finished | events.ForceStop


class Operator:
    """Approves every call, and passes the promises on, on the supervisor's own thread."""

    def __init__(self, supervisor):
        self._supervisor = supervisor

    def tell(self, event):
        if isinstance(event, events.ApprovalNeeded):
            self._supervisor.tell(Decide(event.approval_id, allow=True))
        elif isinstance(event, Promise):
            print(msgspec.json.encode(event).decode(), flush=True)


def die_at_commit(number, before):
    commit, numbers = SQLiteStore.commit, itertools.count(1)

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    def fatal_commit(store, batches):
        fatal = next(numbers) == number
        if fatal and before:
            store.db.set_trace_callback(lambda statement: statement == "COMMIT" and die())
        results = commit(store, batches)
        if fatal:
            die()
        return results

    SQLiteStore.commit = fatal_commit


def start(folder):
    tools = workload.tools(folder / "effects")
    return Agent(ScriptedModel(workload.script), tools=tools, store=folder / "agent.db")


def main(folder, prompts, resume=False, commit=None, before=False):
    if commit:
        die_at_commit(commit, before)
    print(flush=True)
    with start(Path(folder)) as agent:
        agent.subscribe(Operator(agent.supervisor))
        if resume:
            agent.resume(wait=False)
        inbox = Inbox()
        for conversation, run_id in prompts:
            agent.supervisor.tell(Prompt(run_id, conversation, inbox, run_id))
        for _ in prompts:
            inbox.result()


if __name__ == "__main__":
    main(**json.loads(sys.argv[1]))
