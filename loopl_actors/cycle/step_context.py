"""The draft that the handlers of one `step` work on."""

from collections import deque
from copy import copy

from msgspec.structs import force_setattr, replace

from loopl_actors.cycle import results, tokens
from loopl_actors.cycle.effects import Commit, Effect, RunHooks, Start
from loopl_actors.cycle.inputs import HooksDone
from loopl_actors.cycle.linked_list import Link
from loopl_actors.cycle.state import Conversation, Run, State
from loopl_actors.protocol import events, records
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.hooks import BeforeToolCallEvent, HookEvent, MessageAddedEvent
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.records import Call, RunSpec
from loopl_actors.protocol.result import AgentResult


class StepContext:
    """A private copy of a conversation, with the writes and effects gathered so far."""

    def __init__(self, conversation: Conversation, now: float) -> None:
        self.conversation = replace(conversation, calls=list(conversation.calls))
        if run := conversation.run:
            self.conversation.run = replace(run, progress=copy(run.progress))
        self.config = conversation.agent.config
        self.now = now
        self.writes: list[records.Write] = []
        self.effects: list[Effect] = []
        # Hook events that nobody listens to, answered within this step.
        self.unhooked: deque[HooksDone] = deque()

    def done(self) -> tuple[Conversation, tuple[Effect, ...]]:
        conversation = self.conversation
        if not self.writes:
            return conversation, tuple(self.effects)
        self.writes.append(records.SaveWindowState(conversation.pinned, conversation.estimate))
        if conversation.run:
            self.save_progress()
        return conversation, (Commit(tuple(self.writes)), *self.effects)

    def save_progress(self) -> records.Progress:
        run = self.run
        # A cycle whose reply is not stored starts again after a restart, and is counted then.
        cycles, wall_s = run.progress.cycles - run.in_cycle, max(self.now - run.began, 0)
        progress = replace(
            run.progress,
            cycles=cycles,
            wall_s=wall_s,
            unannounced=len(self.conversation.unannounced),
            ending=None if self.suspending else self.ending,
        )
        self.writes.append(records.SaveProgress(run.spec.run_id, progress))
        return progress

    @property
    def run(self) -> Run:
        assert self.conversation.run is not None
        return self.conversation.run

    @property
    def ending(self) -> AgentResult | None:
        return self.run.progress.ending

    @property
    def suspending(self) -> bool:
        """Whether the run is on its way to being suspended, which any real ending overrules."""
        return self.ending is not None and self.ending.suspended

    def end(self, ending: AgentResult, cause: BaseException | None = None) -> None:
        """Decide how the run ends. The first decision stands, unless an answer turns to failure."""
        if (
            not self.ending
            or self.suspending
            or (self.ending.outcome, ending.outcome) == ("answered", "failed")
        ):
            stop_reason = ending.stop_reason or self.run.stop_reason
            self.run.progress.ending = replace(ending, stop_reason=stop_reason, text=self.run.text)
            self.run.cause = cause

    def answer(self) -> None:
        """Take the run's text as its answer, subject to its output type if it has one."""
        self.run.unchecked = self.run.spec.output_schema is not None
        if not self.run.unchecked:
            self.end(AgentResult("answered"))

    def hooks_refused(self, done: HooksDone, cancel: bool | str = False) -> bool:
        """End the run if a hook raised or cancelled."""
        if done.error is not None:
            self.end(results.hook_failed(done.event, done.error), done.error)
        elif cancel:
            self.end(results.by_hook(cancel))
        return done.error is not None or bool(cancel)

    def emit(self, event: events.Event, task: RunSpec | None = None) -> None:
        """Send a new event in the name of a prompt, by default the one under way."""
        task = task or self.run.spec
        force_setattr(event, "conversation", self.conversation.id)
        force_setattr(event, "run_id", task.run_id)
        force_setattr(event, "parent", task.parent)
        self.effects.append(event)

    def enter(self, state: State, detail: str = "", task: RunSpec | None = None) -> None:
        """Move to a state. Only `Idle` leads out of `Cancelling`."""
        conversation = self.conversation
        unwinding = conversation.state is State.CANCELLING and state is not State.IDLE
        if not unwinding and (state, detail) != (conversation.state, conversation.detail):
            conversation.state, conversation.detail = state, detail
            self.emit(events.StateChanged(state.value, detail), task)

    def new_job(self) -> str:
        self.conversation.serial += 1
        return f"{self.conversation.nonce}{self.conversation.serial}"

    def wait(self, state: State, effect: Start, detail: str = "") -> None:
        """Start the one job that the run now waits for."""
        self.enter(state, detail)
        self.run.job, self.run.since = effect.job, self.now
        self.effects.append(effect)

    def hooks(self, event: HookEvent, task: RunSpec | None = None) -> None:
        """Wait for the hooks of an event. `HooksDone` follows whether or not there are any."""
        if effect := self._hooks_effect(job := self.new_job(), event, task or self.run.spec):
            self.wait(State.RUNNING_HOOKS, effect, type(event).__name__)
        self.run.job = job

    def call_hooks(self, event: HookEvent) -> str:
        """Start the hooks of one call, while the other calls go on."""
        if effect := self._hooks_effect(job := self.new_job(), event, self.run.spec):
            self.effects.append(effect)
        return job

    def _hooks_effect(self, job: str, event: HookEvent, task: RunSpec) -> RunHooks | None:
        event.conversation, event.run_id = self.conversation.id, task.run_id
        event.context = task.context
        hooks = self.run.config.hooks.get(type(event), ())
        # Testing for approval, and checking the arguments before it, is user code too.
        tool = event.selected_tool if isinstance(event, BeforeToolCallEvent) else None
        if hooks or (tool and tool.needs_approval is not False):
            return RunHooks(job, self.run.spec, hooks, event, self.run.config.tools)
        self.unhooked.append(HooksDone(job, event))
        return None

    def append(self, message: Message, sender: RunSpec | None = None) -> None:
        """Add a message to the history and the window. `sender` is a prompt that steers the run."""
        conversation, run = self.conversation, self.run
        conversation.window += (message,)
        conversation.size += tokens.size_of(message)
        conversation.calls = [Call(use) for use in message.tool_uses]
        self.writes.append(records.AddMessage(run.spec.run_id, message))
        self.emit(events.MessageAdded(message))
        if MessageAddedEvent in run.config.hooks:
            conversation.unannounced += ((message, sender or run.spec),)
        run.added, run.fitted = Link(message, run.added), False
        if self.window_tokens() > self.window_limit():
            context_length = conversation.agent.context_length
            self.emit(events.ContextPressure(self.request_tokens(), context_length))

    def set_window(self, messages: tuple[Message, ...], task: tuple[int, ...]) -> None:
        self.conversation.window, self.conversation.pinned = messages, task
        self.conversation.size = sum(map(tokens.size_of, messages))
        self.writes.append(records.SetWindow(messages))

    def window_tokens(self) -> float:
        return self.conversation.size * self.conversation.estimate.rate

    def request_tokens(self) -> int:
        size = self.run.config.size + self.conversation.size
        return tokens.estimate(self.conversation.estimate, size)

    def window_limit(self) -> int:
        gauge, setup = self.conversation.estimate, self.conversation.agent
        return tokens.window_limit(gauge, self.run.config.size, setup.context_length)

    def request(self) -> ModelRequest:
        conversation, plan = self.conversation, self.run.config
        return ModelRequest(
            conversation.id,
            conversation.window,
            plan.system_prompt,
            plan.specs,
            self.run.spec.output_schema,
            conversation.agent.store,
            self.config.limits.max_reply_chars,
        )
