"""Several senders share a daemon that is stopped, restarted and made to forget, while its store
is read, backed up, locked, replaced and deleted. Nobody waits for the runs between two actions.
"""

import contextlib
import contextvars
import itertools
import random
import re
from collections import Counter

from loopl_actors import (
    Agent,
    BusyError,
    ModelUnavailableError,
    Prompt,
    StoreError,
    events,
    hook,
)
from loopl_actors.hooks import HookEvent
from loopl_actors.protocol.content import history_fault
from loopl_actors.testing import ScriptedModel
from tests.soak import meddling, workload
from tests.soak.kit import Figure, Inbox, until

USERS, CONVERSATIONS = ("alice", "bob", "carol"), ("north", "south", "west")
IF_BUSY = ("queue", "queue", "steer", "reject", "replace")
DELETIONS = (("",), ("-wal",), ("-shm",), ("-lock",), ("-wal", "-shm", "-lock", ""))
JOB = re.compile(rf"(?:{'|'.join(USERS)})-\d+\.")
TICK = "@1970-01-01T00:00:00Z"
user = contextvars.ContextVar("user", default="daemon")


def as_user(name, action, *arguments):
    scope = contextvars.Context()
    scope.run(user.set, name)
    return scope.run(action, *arguments)


def _calls(inbox):
    """How often it heard each event of a call, with the conversation that heads its family."""
    heard = inbox.all(events.ApprovalNeeded | events.ToolStarted | events.ToolFinished)
    return Counter(((e.parent or e).conversation, type(e), e.tool_use.id) for e in heard)


class Daemon:
    """The actions, and `finish`, which checks every promise that was made during them."""

    def __init__(self, folder):
        (folder / "store").mkdir()
        self.store, self.log = folder / "store" / "agent.db", folder / "effects"
        self.sent, self.forgotten, self.mistakes = [], set(), []
        self.model_is_down, self._numbers = False, itertools.count()
        self.heard, self.ticks = Inbox(), {}
        self.follower = Inbox()
        self._start()

    def _start(self):
        parts = {"tools": workload.tools(self.log), "hooks": [self], "store": self.store}
        self.agent = Agent(ScriptedModel(self._script), **parts)
        self.agent.subscribe(self.heard)
        self.agent.subscribe(self.follower, CONVERSATIONS[0])

    def _script(self, request):
        return ModelUnavailableError() if self.model_is_down else workload.script(request)

    @hook(*HookEvent.__subclasses__())
    def check_sender(self, event):
        said = [event.message] if hasattr(event, "message") else []
        names = [event.run_id, *(message.text for message in said)]
        senders = {name.split("-")[0] for name in names if JOB.fullmatch(name)}
        if senders - {event.context} or user.get() not in (event.context, "daemon"):
            self.mistakes.append((event, user.get()))

    def _send(self, prompt):
        self.sent.append((prompt, inbox := Inbox()))
        as_user(prompt["context"], self.agent.supervisor.tell, Prompt(reply_to=inbox, **prompt))

    def prompt(self, sender, conversation, if_busy):
        job = f"{sender}-{next(self._numbers)}."
        names = {"text": job, "run_id": job, "conversation": conversation}
        self._send(names | {"context": sender, "if_busy": if_busy})

    def schedule(self, sender, conversation):
        """For a moment that is past, so its tick races with whatever comes next."""
        job = f"{sender}-{next(self._numbers)}."
        keywords = {"conversation": conversation, "schedule_id": job, "context": sender, "at": 0}
        as_user(sender, lambda: self.agent.schedule(job, **keywords))
        self.ticks[job] = conversation

    def resend(self, age):
        if kept := [prompt for prompt, _ in self.sent if prompt["run_id"] not in self.forgotten]:
            self._send(kept[-1 - age % len(kept)])

    def wait_for_calls(self):
        """Until each run has ended or come as far as a call."""
        until(lambda: set(self.agent.status().states) <= {"RunningTools"})

    def decide(self, allow):
        for approval in self.agent.approvals():
            self.agent.decide(approval.approval_id, allow)

    def stop(self, sender, conversation):
        as_user(sender, self.agent.stop, conversation)

    def forget(self, conversation):
        with contextlib.suppress(BusyError):
            self.agent.forget(conversation)
            jobs = {p["run_id"] for p, _ in self.sent if p["conversation"] == conversation}
            jobs |= {job for job, name in self.ticks.items() if name == conversation}
            self.forgotten |= jobs | {job + TICK for job in jobs}
            for path in (each for each in self.store.parent.glob("agent.db*") if each.is_file()):
                assert not jobs & set(JOB.findall(path.read_bytes().decode("latin-1"))), path

    def switch_model(self, down):
        self.model_is_down = down

    def resume(self):
        self.agent.resume(wait=False)

    def restart(self):
        self.agent.shutdown()
        self._start()

    def read_and_back_up(self):
        meddling.read_files(self.store.parent)
        meddling.back_up(self.store)

    def lock(self, sender, conversation):
        with meddling.locked(self.store):
            self.stop(sender, conversation)
            self.prompt(sender, conversation, "queue")

    def delete(self, suffixes):
        meddling.delete(self.store, *suffixes)
        until(self._answers)

    def _answers(self):
        with contextlib.suppress(StoreError):
            return self.agent.approvals() is not None

    def replace(self):
        """Someone restores a backup, thinks better of it, and goes back to what was saved."""
        meddling.back_up(self.store).replace(self.store)
        assert not self._answers(), "the daemon went on with a file that is not the store"
        self.agent.shutdown()
        (rescued,) = self.store.parent.glob("agent.db-replaced-????????")
        rescued.replace(self.store)
        self._start()

    def _settle(self):
        self.resume()
        self.decide(True)
        return not (self.agent.schedules() or any(not run.result for run in self.agent.runs()))

    def finish(self):
        self.model_is_down = False
        try:
            until(lambda: self._settle() and all(i.all(events.Terminal) for _, i in self.sent))
            copy = meddling.as_after_a_kill(self.store)
        finally:
            self.agent.shutdown()
        assert not self.mistakes, "a hook ran as the wrong sender"
        followed, everything = (_calls(each) for each in (self.follower, self.heard))
        assert followed <= everything, "a subscriber heard of a call twice"
        assert {name for name, *_ in followed} <= {CONVERSATIONS[0]}, "it heard another family"
        assert all(len(inbox.all(events.Terminal)) == 1 for _, inbox in self.sent)
        assert not [k for k, times in workload.effects(self.log).items() if times > 1], "ran twice"
        with Agent(ScriptedModel([]), store=copy) as next_start:
            self._audit(next_start)

    def _audit(self, agent):
        runs = {run.run_id: run for run in agent.runs()}
        assert not self.forgotten & {run.text for run in runs.values()}
        accepted = {event.run_id for event in self.heard.all(events.Accepted) if not event.parent}
        accepted |= {job + TICK for job in self.ticks}
        assert accepted - self.forgotten <= runs.keys(), "an accepted prompt is lost"
        for event in self.heard.all(events.Terminal):
            assert event.result.reason not in ("internal_error", "hook_error"), event
            if event.result.final and event.run_id in accepted - self.forgotten:
                stored = runs[event.run_id].result
                assert (stored.reason, stored.text) == (event.result.reason, event.result.text)
        calls = Counter()
        for run in runs.values():
            if run.parent:
                calls[run.parent.run_id] += 1 + run.result.metrics.tool_calls
        assert all(runs[job].result.metrics.tool_calls >= count for job, count in calls.items())
        for info in agent.conversations():
            assert history_fault(agent.history(info.conversation)) is None


def check(folder, actions=5_000):
    daemon, chance = Daemon(folder), random.Random(5)
    pick = chance.choice
    choices = {
        lambda: daemon.prompt(pick(USERS), pick(CONVERSATIONS), pick(IF_BUSY)): 8,
        lambda: daemon.schedule(pick(USERS), pick(CONVERSATIONS)): 1,
        lambda: daemon.resend(chance.randrange(5)): 2,
        lambda: daemon.decide(chance.random() < 0.8): 8,
        lambda: daemon.stop(pick(USERS), pick(CONVERSATIONS)): 2,
        lambda: daemon.forget(pick(CONVERSATIONS)): 2,
        lambda: daemon.switch_model(chance.random() < 0.3): 2,
        lambda: daemon.lock(pick(USERS), pick(CONVERSATIONS)): 1,
        lambda: daemon.delete(pick(DELETIONS)): 1,
        daemon.wait_for_calls: 6,
        daemon.resume: 2,
        daemon.restart: 1,
        daemon.read_and_back_up: 1,
        daemon.replace: 1,
    }
    for action in chance.choices(list(choices), list(choices.values()), k=actions):
        action()
    daemon.finish()
    return [
        Figure("actions", actions),
        Figure("prompts and repeats, each with one ending, none lost", len(daemon.sent)),
        Figure("of them forgotten, with no byte left", len(daemon.forgotten)),
        Figure("side effects, none repeated", workload.effects(daemon.log).total()),
    ]
