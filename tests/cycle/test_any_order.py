"""Throws any order of prompts, stops, faults, timers, crashes and late replies at the pure core.

Commits go to a real store, so that a crash restores exactly what a restart would.
"""

import copy
import itertools
import random
import re
from collections import Counter

import msgspec
from hypothesis import HealthCheck, settings, strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec.structs import replace

from loopl_actors import (
    AgentConfig,
    Budget,
    ContextWindowOverflowError,
    Decide,
    Deliver,
    Limits,
    LoopDetector,
    Message,
    MessageStop,
    Metrics,
    ModelThrottledError,
    ModelUnavailableError,
    Retry,
    SlidingWindowConversationManager,
    Stop,
    Tool,
    ToolResult,
    ToolUse,
    events,
    hooks,
    sub_agent,
)
from loopl_actors.cycle import effects, inputs, parking
from loopl_actors.cycle.agent_spec import AgentSpec, ModelSpec
from loopl_actors.cycle.run_table import PHASES
from loopl_actors.cycle.state import State, restore
from loopl_actors.cycle.step import step
from loopl_actors.protocol import queries
from loopl_actors.protocol.content import history_fault
from loopl_actors.protocol.records import Batch, RunSpec, StateChange
from loopl_actors.protocol.vision import UNSEEN, images_in, map_images
from loopl_actors.storage import open_store
from loopl_actors.testing.scripted_model import play
from loopl_actors.tools.selection import Selection
from tests.support.pictures import picture

MODELS = {"default": ModelSpec(700), "seeing": ModelSpec(2000, vision=True)}
PICTURE = picture()
TOOLS = {
    "plain": Tool("plain", "", {}, print),
    "gated": Tool("gated", "", {}, print, needs_approval=True),
    "again": Tool("again", "", {}, print, idempotent=True),
    "recall": Tool("recall", "", {}, print, offer=print),
    "later": Tool("later", "", {}, print),
    "child": sub_agent("child", "", timeout=500),
}
PAIRS = {
    hooks.AfterInvocationEvent: hooks.BeforeInvocationEvent,
    hooks.AfterModelCallEvent: hooks.BeforeModelCallEvent,
    hooks.AfterToolsEvent: hooks.BeforeToolsEvent,
    hooks.AfterToolCallEvent: hooks.BeforeToolCallEvent,
}
HOOK_GROUPS = [*PAIRS.items(), (hooks.MessageAddedEvent,)]
# The benign choice comes most often, so that runs get far enough for the others to matter.
MISCHIEF = [None] * 30 + ["raise", "cancel", "retry"]
REPLIES = ["calls"] * 14 + ["text", "empty", "max_tokens", "content_filtered"]
REPLIES += ["throttle", "outage", "overflow", "bug"]
NAMES = ["plain"] * 3 + ["gated", "again", "later", "child", "nope"]


class AnyOrder(RuleBasedStateMachine):
    @initialize(
        hooked=st.tuples(*[st.booleans()] * len(HOOK_GROUPS)),
        executor=st.sampled_from(["concurrent", "sequential"]),
        halt=st.booleans(),
        offering=st.booleans(),
        searched=st.booleans(),
    )
    def start(self, hooked, executor, halt, offering, searched):
        config = AgentConfig(
            tool_executor=executor,
            loop_detector=LoopDetector(4, halt),
            retry=Retry(3),
            limits=Limits(max_calls_per_reply=3, max_queued_prompts=3, max_result_chars=500),
            offer_matches=offering,
        )
        groups = itertools.compress(HOOK_GROUPS, hooked)
        registered = {event: (print,) for group in groups for event in group}
        tools = TOOLS | ({"huge": Tool("huge", "long " * 400, {}, print)} if searched else {})
        self.setup = AgentSpec(config, tools=tools, hooks=registered, models=MODELS)
        self.store, self.ids, self.now = open_store(None), itertools.count(), 0.0
        self.texts, self.ended, self.answered = {}, set(), []
        self.may_start, self.approvals, self.allowed = Counter(), {}, set()
        self.task_texts, self.finished = [], {}
        self.senders, self.children, self.offered, self.banned = {}, {}, set(), set()
        self.announced, self.started, self.delivered = Counter(), [], set()
        self.cut_short, self.jobs, self.deadlines = set(), {}, {}
        self.crash()

    def teardown(self):
        if not hasattr(self, "store"):
            return
        for _ in range(1000):
            self.send(inputs.Wake())
            if not (job := next((j for j in self.jobs.values() if not is_deadline(j)), None)):
                break
            self.reply(job, "text", [], None)
        assert self.state.state is State.IDLE and not self.jobs
        assert self.ended == set(self.texts), "a prompt never got its terminal event"
        assert not +self.open_hooks, "a Before hook never got its After"
        if hooks.MessageAddedEvent in self.setup.hooks:
            assert set(self.announced.values()) <= {0}, "a message was not announced just once"
        history = self.store.read(queries.ReadHistory("c"))
        assert history_fault(history) is None
        stored = {r.tool_use_id: r for message in history for r in message.tool_results}
        hint = re.compile(r"search them with recall.*\)")
        for call, result in stored.items():
            stored[call] = replace(result, content=hint.sub("too long to show", result.content))
        assert not any(a.is_offer and b.is_offer for a, b in itertools.pairwise(history))
        assert stored == self.finished, "a result differs from the one announced"
        if images_in(history):
            assert self.store.read(queries.ReadImages((PICTURE.id,))), "an image was not stored"
        self.store.close()

    def send(self, message):
        before, self.now = self.state, self.now + 1
        untouched = shallow(before)
        self.state, todo = step(before, message, self.now)
        assert shallow(before) == untouched, "step changed its argument"
        assert not any(image.data for image in images_in(self.state.window)), "bytes are held"
        if run := self.state.run:
            assert self.state.state in (PHASES[run.phase].state, State.CANCELLING)
        for effect in todo:
            self.perform(effect)
        if self.state is not before and parking.can_pack(self.state):
            self.park_and_load()
        return todo

    def park_and_load(self):
        """Go on from what a parked run would be rebuilt from, which must be all that it needs."""
        before, timers = self.state, [timer for _, timer in parking.timers(self.state)]
        assert all(self.jobs[timer.job] == timer for timer in timers)
        if sum(isinstance(job, effects.Delegate) for job in self.jobs.values()) + len(
            timers
        ) == len(self.jobs):
            restored = restore("c", self.setup, self.store.read(queries.Load("c"))[0], "new")
            self.state = parking.unpack(restored, parking.pack(before), self.setup, {})
            unused = {name: getattr(before.run, name) for name in parking.UNUSED}
            assert replace(self.state, run=replace(self.state.run, **unused)) == before

    def perform(self, effect):
        if isinstance(effect, events.Event):
            assert effect.run_id not in self.ended, "an event came after the terminal one"
        if isinstance(effect, events.MessageAdded):
            self.announced[msgspec.json.encode(effect.message)] += 1
        if isinstance(effect, effects.Start):
            self.jobs[effect.job] = effect
        match effect:
            case effects.Commit(writes):
                self.revision += 1
                assert self.store.commit([Batch("c", self.revision, self.now, writes)]) == [
                    "applied"
                ]
            case effects.Cancel(job):
                self.answered.append(inputs.ToolDone(self.jobs.pop(job).job, "late"))
            case events.Terminal(result) if not result.final and result.suspended:
                assert effect.run_id in {ticket.spec.run_id for ticket in self.stored_tickets()}
            case effects.Delegate(spec=task, child=child):
                assert child.context == task.context
                deadline = self.deadlines.setdefault(child.run_id, self.now + 500)
                assert effect.deadline == deadline, "a sub-agent's timeout began again"
                self.children.setdefault(child.run_id, task.run_id)
            case events.Terminal(result):
                self.ended.add(effect.run_id)
                assert effect.run_id not in self.children.values(), (
                    "a sub-agent outlived its parent"
                )
                assert (result.outcome == "answered") == (result.reason is None)
            case effects.Answer(Decide(approval_id, True), answer) if answer.status == "applied":
                self.allowed.add(self.approvals[approval_id])
            case effects.Answer(Deliver(call), answer) if answer.status == "applied":
                assert call not in self.finished, "a finished call took a result"
                self.delivered.add(call)
            case events.ApprovalNeeded(approval_id, use):
                self.approvals[approval_id] = use.id
            case events.ToolFinished(use, result):
                assert self.finished.setdefault(use.id, result) is result, "two results for a call"
                returned = bool(re.match(r"(\[The approver.*\n)?result", result.content))
                kept = use.id in self.store.read(queries.ReadToolState("c"))
                late = use.name == "later" or use.id in self.delivered
                assert kept == returned or late or "withheld" in result.content, "state, no result"
                words = ("delivered", "withheld")
                assert use.id not in self.delivered or any(w in result.content for w in words)
            case events.MessageAdded(message) if message.text in self.texts.values():
                run = self.state.run
                if run and self.texts[effect.run_id] == message.text:
                    self.task_texts = []
                self.task_texts.append(message.text)
            case effects.RunTool(use=use):
                self.started.append(use.id)
                assert use.id not in self.banned, "its request did not offer the tool"
                self.may_start[use.id] -= use.name != "again" or use.id not in self.cut_short
                self.cut_short.discard(use.id)
                assert self.may_start[use.id] >= 0, "a call started twice"
                assert use.name != "gated" or use.id in self.allowed, "it was never approved"
                calls = self.store.read(queries.Load("c"))[0].calls.values()
                assert any(c.use.id == use.id and c.stage == "running" for c in calls)
            case effects.RunHooks(event=event) if effect.hooks:
                assert event.context == self.senders[event.run_id], "a hook got the wrong sender"
                self.count_hook(event)
            case effects.CallModel(spec=task, request=request):
                assert history_fault(request.messages) is None, "the window splits a pair"
                window = self.store.read(queries.ReadWindow("c"))
                if task.model is None:
                    window = map_images(window, lambda image: UNSEEN)
                assert request.messages == window
                self.offered = {spec.name for spec in request.tools}
                seen = [message.text for message in request.messages]
                if task.text:
                    assert {task.text, *self.task_texts} <= set(seen), "the window lost the task"

    def stored_tickets(self):
        return self.store.read(queries.Load("c"))[0].queue

    def count_hook(self, event):
        if isinstance(event, hooks.MessageAddedEvent) and event.message.text in self.texts.values():
            assert event.context == self.senders[event.message.text.removeprefix("task ")]
        call = event.tool_use.id if hasattr(event, "tool_use") else None
        if type(event) in PAIRS:
            key = (PAIRS[type(event)], event.run_id, call)
            self.open_hooks[key] -= 1
            assert self.open_hooks[key] == 0, "an After hook without its Before"
        elif type(event) in PAIRS.values():
            self.open_hooks[type(event), event.run_id, call] += 1

    @rule(
        if_busy=st.sampled_from(["queue", "queue", "steer", "steer", "reject", "replace"]),
        budget=st.sampled_from(
            [None] * 3 + [Budget(2), Budget(max_tool_calls=2), Budget(max_wall_time=99)]
        ),
        kind=st.sampled_from(["text"] * 4 + ["continue", "typed", "pictured"]),
        sender=st.sampled_from(["alice", "alice", "bob"]),
    )
    def prompt(self, if_busy, budget, kind, sender):
        run_id = f"r{next(self.ids)}"
        text = self.texts[run_id] = None if kind == "continue" else f"task {run_id}"
        self.senders[run_id], schema = sender, {} if kind == "typed" else None
        spec = RunSpec(run_id, text, schema, budget=budget, context=sender)
        if kind == "pictured":
            spec = msgspec.structs.replace(spec, model="seeing", images=[PICTURE])
        self.send(inputs.Submit(spec, if_busy))

    @precondition(lambda self: self.texts)
    @rule(data=st.data())
    def stop(self, data):
        self.send(Stop("c", data.draw(st.sampled_from([None, *self.texts]))))

    @precondition(lambda self: self.approvals)
    @rule(age=st.integers(0, 3), allow=st.booleans(), correct=st.booleans())
    def decide(self, age, allow, correct):
        approval_id = list(self.approvals)[-1 - age % len(self.approvals)]
        arguments = {"task": "other"} if allow and correct else None
        todo = self.send(Decide(approval_id, allow, arguments=arguments))
        assert sum(isinstance(effect, effects.Answer) for effect in todo) == 1

    @precondition(lambda self: self.started)
    @rule(age=st.integers(0, 3))
    def deliver(self, age):
        call = self.started[-1 - age % len(self.started)]
        todo = self.send(Deliver(call, ToolResult(call, "delivered", images=(PICTURE,) * age)))
        assert sum(isinstance(effect, effects.Answer) for effect in todo) == 1

    @precondition(lambda self: self.jobs)
    @rule(seed=st.integers(), count=st.sampled_from([1, 2, 5, 12, 40]))
    def replies(self, seed, count):
        """A stretch of replies, with the odd interruption wherever that happens to fall."""
        luck = random.Random(seed)
        for _ in range(count):
            if self.jobs:
                job = luck.choice(list(self.jobs.values()))
                names = luck.choices(NAMES, k=luck.randint(1, 4))
                self.reply(job, luck.choice(REPLIES), names, luck.choice(MISCHIEF))
            if self.state.run and (chance := luck.random()) < 0.4:
                if chance < 0.04:
                    self.send(Stop("c", self.state.run.spec.run_id))
                elif chance < 0.08:
                    self.crash()
                    self.resume()
                elif chance < 0.14 and self.started:
                    self.deliver(0)
                elif self.approvals:
                    self.decide(0, chance < 0.3, chance < 0.22)

    def reply(self, job, kind, names, mischief):
        del self.jobs[job.job]
        error = ValueError("x") if mischief == "raise" else None
        shrinks = False
        match job:
            case effects.CallModel():
                reply = self.stream(job, kind, names)
            case effects.RunHooks(event=event):
                reply = inputs.HooksDone(job.job, self.meddle(event, mischief), error)
                if isinstance(event, hooks.MessageAddedEvent):
                    self.announced[msgspec.json.encode(event.message)] -= 1
                elif job.skip_if_stopping and self.skips(kind):
                    reply = inputs.HooksDone(job.job, event, skipped=True)
                    self.open_hooks[type(event), event.run_id, event.tool_use.id] -= bool(job.hooks)
            case effects.Delegate(child=child) | effects.StopChild(child=child):
                self.children.pop(child.run_id, None)
                reply = inputs.ToolDone(job.job, "the child's", spent=Metrics(output_tokens=1))
            case effects.ReduceContext(window=window):
                messages = tuple(SlidingWindowConversationManager().reduce_context(window))
                assert history_fault(messages) is None, "the manager splits a pair"
                assert all(window.messages[index] in messages for index in window.task)
                if kind == "calls":
                    messages = (Message("user", "summary " * 20 * len(names)), *messages)
                old, new = (sum(map(window.tokens, each)) for each in (window.messages, messages))
                shrinks = not mischief and new < old - 1
                # A careless manager must not get a broken window past the core either.
                reply = inputs.Reduced(job.job, messages[1:] if mischief else messages, error)
            case effects.FindMatches():
                reply = inputs.MatchesFound(job.job, [f"match {job.job}"] * (len(names) - 1))
            case effects.ChooseTools():
                matches = [spec.name for spec in job.request.tools[:2]]
                chosen = Selection(job, lambda text: matches).request()
                reply = inputs.ToolsChosen(job.job, None if error else chosen, error)
            case effects.CheckOutput():
                reply = inputs.OutputChecked(job.job, None, error)
            case effects.StartTimer():
                reply = job.reply(job.job)
            case effects.RunTool(use=use):
                self.send(inputs.Streamed(job.job, [events.ToolProgress(use, "on")]))
                content, changes = "result " * 3 ** len(names), (StateChange(use.id, True),)
                reply = inputs.ToolDone(job.job, content, bool(error), error, changes=changes)
                reply = msgspec.structs.replace(reply, images=(PICTURE,) * (len(names) == 2))
                reply = replace(reply, deferred_s=50) if use.name == "later" else reply
        taken = any(isinstance(effect, events.ContextReduced) for effect in self.send(reply))
        assert taken or not shrinks, "a window of fewer tokens was not taken"
        self.answered.append(reply)

    def skips(self, kind):
        return self.state.state is State.CANCELLING and kind == "calls"

    def stream(self, job, kind, names):
        uses = [ToolUse(name, {"task": "t"}, f"call{next(self.ids)}") for name in names]
        self.may_start.update(use.id for use in uses)
        self.banned.update(use.id for use in uses if use.name not in self.offered)
        turn = {"text": ["fine"], "empty": [], "calls": uses}.get(
            kind, ["so", *uses, MessageStop(kind)]
        )
        errors = {"throttle": ModelThrottledError, "overflow": ContextWindowOverflowError}
        error = (errors | {"bug": KeyError, "outage": ModelUnavailableError}).get(kind)
        self.send(inputs.Streamed(job.job, list(play(turn))[: 3 if error else None]))
        return inputs.ModelEnded(job.job, error and error())

    def meddle(self, event, mischief):
        names = {"cancel": ("cancel", "cancel_tool", "end_turn"), "retry": ("retry",)}
        changes = {name: "why" for name in names.get(mischief, ()) if name in event.WRITABLE}
        if "retry" in changes and isinstance(event, hooks.AfterToolCallEvent):
            self.may_start[event.tool_use.id] += 1
            self.delivered.discard(event.tool_use.id)
        if mischief == "retry" and isinstance(event, hooks.BeforeModelCallEvent):
            changes["tools"] = event.tools[1:]
        return replace(event, **changes)

    @precondition(lambda self: any(isinstance(j, effects.CallModel) for j in self.jobs.values()))
    @rule()
    def half_a_reply(self):
        (job,) = (job for job in self.jobs.values() if isinstance(job, effects.CallModel))
        for event in list(play(["partial"]))[:3]:
            self.send(inputs.Streamed(job.job, [event]))

    @precondition(lambda self: self.answered)
    @rule(data=st.data())
    def late_or_duplicate_reply(self, data):
        before = self.state
        (effect,) = self.send(data.draw(st.sampled_from(self.answered)))
        assert isinstance(effect, effects.Dropped) and self.state is before

    @rule()
    def crash(self):
        if hasattr(self, "state") and not self.state.run:
            assert not +self.open_hooks, "a Before hook never got its After"
        snapshot = self.store.read(queries.Load("c"))[0]
        self.cut_short |= {c.use.id for c in snapshot.calls.values() if c.stage == "running"}
        self.state = restore("c", self.setup, snapshot, f"n{next(self.ids)}-")
        self.revision, self.jobs, self.open_hooks = snapshot.revision, {}, Counter()

    @precondition(lambda self: self.state.state is State.SUSPENDED)
    @rule()
    def resume(self):
        self.send(inputs.Wake())

    @invariant()
    def a_run_always_waits_for_something(self):
        if self.state.run:
            assert any(not is_deadline(job) for job in self.jobs.values())
        else:
            assert not self.jobs
            assert self.state.state is (State.SUSPENDED if self.state.queue else State.IDLE)


def is_deadline(job):
    return isinstance(job, effects.StartTimer) and job.reply is inputs.OutOfTime


def shallow(state):
    run = state.run and (msgspec.structs.astuple(state.run), copy.copy(state.run.progress))
    return msgspec.structs.astuple(state), list(state.calls), run


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(
    max_examples=600,
    report_multiple_bugs=False,
    stateful_step_count=30,
    suppress_health_check=list(HealthCheck),
)
