"""What the handlers of one `step` work on, and the operations that they share."""

from collections import deque
from typing import Any

from msgspec.structs import force_setattr, replace

from loopl_actors.cycle import images, results, tokens
from loopl_actors.cycle.agent_spec import ModelSpec, config_for
from loopl_actors.cycle.effects import Cancel, Commit, Effect, Prepare, RunHooks, Start
from loopl_actors.cycle.inputs import HooksDone, Input
from loopl_actors.cycle.linked_list import Link
from loopl_actors.cycle.state import Conversation, Run, State
from loopl_actors.protocol import events, records, vision
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.hooks import (
    BeforeModelCallEvent,
    BeforeToolCallEvent,
    HookEvent,
    MessageAddedEvent,
)
from loopl_actors.protocol.model import DEFAULT_MODEL, ModelRequest, Priority
from loopl_actors.protocol.records import Call, RunSpec
from loopl_actors.protocol.result import AgentResult
from loopl_actors.protocol.stream import StopReason


class StepContext:
    """A private copy of a conversation, with the writes and effects gathered so far."""

    # The conversation's run, for the handlers that are called only while there is one.
    run: Run

    def __init__(self, conversation: Conversation, now: float) -> None:
        self.conversation = replace(conversation, calls=list(conversation.calls))
        if run := conversation.run:
            self.run = self.conversation.run = replace(run, progress=replace(run.progress))
        self.config = conversation.agent.config
        self.now = now
        self.writes: list[records.Write] = []
        self.effects: list[Effect] = []
        # The replies to hook events that have no hooks, which this same step takes.
        self.inbox: deque[Input] = deque()

    def done(self) -> tuple[Conversation, tuple[Effect, ...]]:
        """The result of the step. If anything was written, the first effect is its commit."""
        conversation = self.conversation
        if not self.writes:
            return conversation, tuple(self.effects)
        named = dict(conversation.estimates)
        default = named.pop(DEFAULT_MODEL, None) or records.TokenEstimate()
        self.writes.append(records.SaveWindowState(conversation.pinned, default, named))
        if conversation.run:
            self.save_progress()
        return conversation, (Commit(tuple(self.writes)), *self.effects)

    def save_progress(self) -> records.Progress:
        run = self.run
        progress = replace(
            run.progress,
            # A cycle whose reply is not stored starts again after a restart, and is counted then.
            cycles=run.finished_cycles,
            wall_s=max(self.now - run.began, 0),
            unannounced=len(run.unannounced),
            ending=None if self.suspending else self.ending,
        )
        self.writes.append(records.SaveProgress(run.spec.run_id, progress))
        return progress

    @property
    def ending(self) -> AgentResult | None:
        """How the run will end, once that is decided. It still runs the hooks that it owes."""
        return self.run.progress.ending

    @property
    def suspending(self) -> bool:
        """Whether the run will be suspended instead of ended. Any other ending overrules that."""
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

    def withdraw(self, ending: AgentResult, cause: BaseException | None = None) -> None:
        """End a run that the model cannot take. If it has only begun, put the window back."""
        self.end(ending, cause)
        if self.run.progress.cycles == 1 and self.run.spec.text is not None:
            self.set_window(*self.run.origin)

    def answer(self, text: str, stop_reason: StopReason) -> None:
        """Take a text as the run's answer. That is its ending, unless an output check is due."""
        self.run.text, self.run.stop_reason = text, stop_reason
        if self.run.spec.output_schema is None:
            self.end(AgentResult("answered"))

    def hooks_refused(self, done: HooksDone[Any], cancel: bool | str = False) -> bool:
        """End the run if a hook raised or cancelled, and say whether one did."""
        if refusal := results.hooks_refusal(done, cancel):
            self.end(refusal, done.error)
        return refusal is not None

    def emit(self, event: events.Event, spec: RunSpec | None = None) -> None:
        """Send a new event in the name of a prompt, by default the one under way."""
        spec = spec or self.run.spec
        force_setattr(event, "conversation", self.conversation.id)
        force_setattr(event, "run_id", spec.run_id)
        if spec.lineage:
            force_setattr(event, "parent", spec.parent)
        self.effects.append(event)

    def enter(self, state: State, detail: str = "", spec: RunSpec | None = None) -> None:
        """Tell subscribers of a new state. Only `Idle` leads out of `Cancelling`."""
        conversation = self.conversation
        changed = state is not conversation.state or detail != conversation.detail
        if changed and (conversation.state is not State.CANCELLING or state is State.IDLE):
            conversation.state, conversation.detail = state, detail
            self.emit(events.StateChanged(str(state), detail), spec)

    def new_job(self) -> str:
        self.conversation.serial += 1
        return f"{self.conversation.nonce}{self.conversation.serial}"

    def hooks(self, event: HookEvent, sender: RunSpec | None = None) -> RunHooks:
        """The job that runs an event's hooks for a prompt, by default the one under way."""
        run, sender = self.run, sender or self.run.spec
        event.conversation, event.run_id = self.conversation.id, sender.run_id
        event.context = sender.context
        hooks = run.config.hooks.get(type(event), ())
        return RunHooks(self.new_job(), run.spec, hooks, event, run.config.tools)

    def start(self, job: Start, state: State) -> None:
        """Ask for a job, and enter the state of waiting for it. Empty hooks reply in this step."""
        detail = (job.spec.model or "") if state is State.CALLING_MODEL else ""
        if isinstance(job, RunHooks):
            # Testing for approval, and checking the arguments before it, is user code too.
            tool = job.event.selected_tool if isinstance(job.event, BeforeToolCallEvent) else None
            if not (job.hooks or (tool and tool.needs_approval is not False)):
                self.inbox.append(HooksDone(job.job, job.event))
                return
            detail = type(job.event).__name__ if state is State.RUNNING_HOOKS else ""
        self.enter(state, detail)
        self.effects.append(job)

    def cancel_job(self) -> None:
        assert self.run.job is not None
        self.effects.append(Cancel(self.run.job))

    def append(self, message: Message, sender: RunSpec | None = None) -> None:
        """Add a message to the history and the window. `sender` is a prompt that steers the run."""
        conversation, run = self.conversation, self.run
        if cost := tokens.image_tokens(message):
            conversation.image_tokens += cost
            (message,) = images.store_messages(self.writes, (message,))
        conversation.window += (message,)
        conversation.size += tokens.size_of(message)
        conversation.calls = [Call(use) for use in message.tool_uses]
        self.writes.append(records.AddMessage(run.spec.run_id, message))
        self.emit(events.MessageAdded(message))
        if MessageAddedEvent in run.config.hooks:
            run.unannounced += ((message, sender or run.spec),)
        run.added = Link(message, run.added)
        if self.window_tokens() > self.window_limit():
            self.emit(events.ContextPressure(self.request_tokens(), self.model.context_length))

    def set_window(self, messages: tuple[Message, ...], pinned: tuple[int, ...]) -> None:
        messages = images.store_messages(self.writes, messages)
        self.conversation.window, self.conversation.pinned = messages, pinned
        self.conversation.image_tokens = sum(map(tokens.image_tokens, messages))
        self.conversation.size = sum(map(tokens.size_of, messages))
        self.writes.append(records.SetWindow(messages))

    @property
    def model(self) -> ModelSpec:
        """The run's model. If the agent has none of that name, the run makes no model call."""
        return self.conversation.agent.model(self.run.spec.model_name)

    def image_tokens(self) -> int:
        cost = self.conversation.image_tokens
        return cost if cost and self.model.vision else 0

    def renew_tools(self) -> None:
        """Give the run the agent's tools as they are now. It keeps the hooks that it began with."""
        agent = replace(self.conversation.agent, hooks=self.run.config.hooks)
        self.run.config, self.run.chosen_size = config_for(agent, self.run.spec), None

    def window_tokens(self) -> float:
        return self.conversation.size * self.conversation.estimate.rate + self.image_tokens()

    def request_tokens(self) -> int:
        size = self.run.fixed_size + self.conversation.size
        return tokens.tokens_in(self.conversation.estimate, size) + self.image_tokens()

    def window_limit(self) -> int:
        estimate, length = self.conversation.estimate, self.model.context_length
        return tokens.window_limit(estimate, self.run.fixed_size, length)

    @property
    def may_hint(self) -> bool:
        """A hook may redact the request, so the model gets nothing that has not passed it."""
        hooked = BeforeModelCallEvent in self.run.config.hooks
        return self.model.takes_hints and not hooked

    def priority(self) -> Priority:
        """The run's own, unless an interactive prompt has joined it or waits behind it."""
        own = self.run.spec.priority
        waiting = (queued.spec.priority for queued in self.conversation.queue)
        return own if own == "interactive" or "interactive" not in waiting else "interactive"

    def request(self) -> ModelRequest:
        conversation, config = self.conversation, self.run.config
        return ModelRequest(
            conversation.id,
            conversation.window,
            config.system_prompt,
            config.specs,
            self.run.spec.output_schema,
            conversation.agent.state_path,
            self.config.limits.max_reply_chars,
            self.priority(),
            needs_vision=any(spec.images for spec in self.run.opened),
        )

    def outgoing(self, request: ModelRequest) -> tuple[ModelRequest, tuple[str, ...]]:
        """A request as the model takes it, and the ids of the images to read from the store."""
        if not (self.conversation.image_tokens or BeforeModelCallEvent in self.run.config.hooks):
            return request, ()
        if not self.model.vision:
            return vision.text_only(replace(request, needs_vision=False)), ()
        shown = vision.images_in(request.messages)
        return request, tuple(dict.fromkeys(image.id for image in shown if image.data is None))

    def hint(self, request: ModelRequest) -> None:
        """Tell the model how the next request will start. Call it only if `may_hint`."""
        self.effects.append(Prepare(*self.outgoing(request), self.run.spec.model_name))
