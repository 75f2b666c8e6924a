"""Takes down a real run as the parts of a scenario. It works in the supervisor's thread."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import msgspec

from loopl_actors.actors.orders import Sent, admission
from loopl_actors.actors.tool_pool import BadArgumentsError
from loopl_actors.cycle import assembler, effects, inputs
from loopl_actors.hooks import register
from loopl_actors.protocol import commands, events
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.content import Message, ReasoningBlock, clip
from loopl_actors.protocol.errors import describe
from loopl_actors.protocol.hooks import BeforeModelCallEvent, BeforeToolCallEvent
from loopl_actors.protocol.stream import Loading
from loopl_actors.protocol.tool import SubAgent, Tool
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Job
from loopl_actors.testing.scenario.doubles import hook_name
from loopl_actors.testing.scenario.script import ERRORS, script_of, specs_of
from loopl_actors.testing.scenario.trace import Trace

Data = dict[str, Any]
# What a model call or a tool takes if it was cut short: longer than whatever cut it.
UNTIL_STOPPED = 1_000_000


class Recorder:
    """Moments are a millisecond apart at least, so that a replay keeps their order."""

    def __init__(
        self, clock: Clock, config: AgentConfig, tools: Iterable[Tool], hooks: Iterable[Any]
    ) -> None:
        self._clock, self._limits = clock, config.limits
        self.trace, self.tools = Trace(), _described(tools)
        self.turns: list[Data] = []
        self.hooks = _declared(hooks)
        self.steps: list[Data] = []
        self._began: float | None = None
        self._latest = -1.0
        # By conversation: its first ancestor, its tools, and when it last moved on.
        self._roots: dict[str, str] = {}
        self._scopes: dict[str, Data] = {}
        self._moved: dict[str, float] = {}
        self._added: Counter[str] = Counter()
        self._called: set[str] = set()
        self._open: dict[tuple[str, str], Data] = {}
        self._approvals: dict[str, events.ApprovalNeeded] = {}
        self._hook_counts: Counter[tuple[str, type]] = Counter()
        # By event: the step that gave it its first hook, from which a replay counts `nth`.
        self._first_added: dict[str, Data] = {}
        self._running: set[tuple[str, str]] = set()
        self._accepted: set[tuple[str, str]] = set()

    def stamp(self, conversation: str) -> float:
        self._began = self._clock.now() if self._began is None else self._began
        self._latest = round(max(self._latest + 0.001, self._clock.now() - self._began, 0), 3)
        self._moved[self._roots.get(conversation, conversation)] = self._latest
        return self._latest

    def command(self, sent: Sent) -> None:
        command = sent.command
        name, conversation = self.trace.name, getattr(command, "conversation", "")
        match command:
            case commands.Prompt() if not self._is_repeat(command):
                step, fields = "prompt", self._prompt(command, sent)
            case commands.Stop(_, run_id):
                step, fields = "stop", {"run_id": run_id and name(run_id)}
            case commands.Decide(approval_id, allow, reason) if approval_id in self._approvals:
                asked = self._approvals[approval_id]
                step, conversation = "decide", asked.conversation
                fields = {"allow": allow, "reason": reason or None, "call": asked.tool_use.id}
            case commands.ReplaceMessages(_, messages):
                step, fields = "replace_messages", {"messages": [*map(script_of, messages)]}
                self._called.add(conversation)
            case commands.Forget():
                step, fields = "forget", {}
            case commands.Shutdown(drain) if self._running:
                step, fields = "shutdown", {"drain": drain or None}
            case commands.AddHook(hook):
                self._add_hook(hook)
                return
            case _:
                return
        if conversation not in ("", "default") and step != "decide":
            fields["conversation"] = name(conversation)
        fields["at"] = self.stamp(conversation) or None
        self.steps.append({step: _given(fields)})

    def _add_hook(self, hook: Any) -> None:
        if not self.steps:
            self.hooks += _declared([hook])
            return
        for script in _declared([hook]):
            self.steps.append({"add_hook": {"hook": script, "at": self.stamp("")}})
            if all(script["on"] != other["on"] for other in self.hooks):
                self._first_added.setdefault(script["on"], self.steps[-1])

    def _is_repeat(self, prompt: commands.Prompt) -> bool:
        key = (prompt.conversation, prompt.run_id)
        return key in self._running or key in self._accepted

    def _prompt(self, prompt: commands.Prompt, sent: Sent) -> Data:
        task = admission(prompt, sent, self._limits).spec
        self._running.add((prompt.conversation, task.run_id))
        name = self.trace.name(task.run_id)
        return {
            "text": task.text,
            "run_id": name if name == task.run_id else None,
            "if_busy": None if prompt.if_busy == "queue" else prompt.if_busy,
            "budget": task.budget and _given(msgspec.to_builtins(task.budget)),
            "output": task.output_schema,
            "system_prompt": task.system_prompt,
            "tools": task.tools,
            "context": task.context,
        }

    def tell(self, event: events.Event) -> None:
        """A turn or a call is opened by its event, since a stop may come before its job does."""
        name = event.conversation
        self.trace.add_message(event, 0)
        if event.parent and name not in self._roots:
            parent = event.parent.conversation
            self._roots[name] = self._roots.get(parent, parent)
            self._scopes[name] = self._tool(parent, name.partition("/")[0])["agent"]["tools"]
        match event:
            case events.StateChanged("CallingModel"):
                self.turns.append({"conversation": self.trace.name(name), "takes": UNTIL_STOPPED})
                self._open[name, ""] = self.turns[-1]
            case events.ToolStarted(use) if "agent" not in (tool := self._tool(name, use.name)):
                outcome = {"input": use.input, "takes": UNTIL_STOPPED}
                tool.setdefault("calls", []).append(outcome)
                self._open[name, use.id] = outcome
            case events.ApprovalNeeded(approval_id, use):
                self._approvals[approval_id] = event
                cases = self._tool(name, use.name).get("needs_approval")
                if isinstance(cases, list) and use.input not in cases:
                    cases.append(use.input)
            case events.MessageAdded():
                self._added[name] += 1
            case events.Accepted():
                self._accepted.add((name, event.run_id))
            case events.Terminal():
                self._running.discard((name, event.run_id))

    def _tool(self, conversation: str, name: str) -> Data:
        tool: Data = self._scopes.get(conversation, self.tools).setdefault(name, {})
        return tool

    def track(self, job: Job) -> None:
        order, name, on_reply = job.order, job.owner.conversation, job.on_reply
        began = self._moved.get(self._roots.get(name, name), 0)
        if isinstance(order, effects.CallModel):
            self._note_history(name, order.request.messages)
            request = self.trace.of_request(order.request)
            self.trace.add("ModelCalled", 0, name, order.spec.run_id, changes=request["changes"])
            hear = partial(self._hear_model, name, self._open.pop((name, ""), {}), began)
        elif isinstance(order, effects.RunTool):
            outcome = self._open.pop((name, order.use.id), {})
            hear = partial(self._hear_tool, name, outcome, began)
        elif isinstance(order, effects.RunHooks) and order.hooks:
            if isinstance(order.event, BeforeModelCallEvent):
                self._note_history(name, order.event.messages)
            self._hook_counts[key := (name, type(order.event))] += 1
            hear = partial(self._hear_hooks, order, self._hook_counts[key])
        else:
            return

        def replied(reply: Any) -> None:
            hear(reply)
            on_reply(reply)

        job.on_reply = replied

    def _note_history(self, name: str, messages: Sequence[Message]) -> None:
        """What a conversation held before the recording is put back before its first prompt."""
        earlier = messages[: max(len(messages) - self._added[name], 0)]
        if earlier and name not in self._called:
            fields = {"conversation": name, "messages": [*map(script_of, earlier)]}
            self.steps.insert(0, {"replace_messages": fields})
        self._called.add(name)

    def _hear_model(self, name: str, turn: Data, began: float, reply: Any) -> None:
        if isinstance(reply, inputs.Streamed):
            for event in reply.events:
                if not isinstance(event, Loading):
                    turn["draft"], _ = assembler.fold(
                        turn.get("draft", assembler.PartialMessage()), event
                    )
            return
        turn["takes"] = round(self.stamp(name) - began, 3)
        if reply.error:
            turn["raise"] = _raised(reply.error)
            turn["retry_after"] = getattr(reply.error, "retry_after", None)

    def _hear_tool(self, name: str, outcome: Data, began: float, reply: Any) -> None:
        outcome["takes"] = round(self.stamp(name) - began, 3)
        if isinstance(reply, inputs.ToolDone):
            content = clip(reply.content, self._limits.max_result_chars)
            outcome["error" if reply.failed else "returns"] = content
            if isinstance(reply.error, BadArgumentsError):
                outcome["takes"] = 0  # A real tool refuses them before a replay can make it wait.

    def _hear_hooks(self, order: effects.RunHooks, nth: int, reply: Any) -> None:
        script: Data = {"name": hook_name(order.hooks[0]), "on": type(order.event).__name__}
        script |= {"conversation": self.trace.name(order.event.conversation), "nth": nth}
        if reply.error:
            script["raise"] = _raised(reply.error)
        elif changes := dict(_changes(order, reply.event)):
            script["set"] = changes
        else:
            return
        if step := self._first_added.get(type(order.event).__name__):
            added = {"add_hook": step["add_hook"] | {"hook": script}}
            self.steps.insert(self.steps.index(step) + 1, added)
        else:
            self.hooks.append(script)

    def finish(self) -> None:
        """Put each streamed reply into words, and give its calls the ids that a replay will."""
        ids: dict[str, str] = {}
        alone = len({turn["conversation"] for turn in self.turns}) == 1
        for index, turn in enumerate(self.turns):
            draft = turn.pop("draft", assembler.PartialMessage())
            reply = assembler.assemble(draft, self._limits.max_argument_depth)
            for use in reply.tool_uses:
                ids[use.id] = f"c{len(ids) + 1}"
            usual = "tool_use" if reply.tool_uses else "end_turn"
            thought = "".join(b.text for b in reply.content if isinstance(b, ReasoningBlock))
            conversation = turn.pop("conversation")
            words = {
                "conversation": None if alone else conversation,
                "think": thought or None,
                "say": reply.text or None,
                "call": script_of(reply).get("call"),
                "stop_reason": None if draft.stop_reason == usual else draft.stop_reason,
                "usage": msgspec.to_builtins(draft.metadata.usage),
            }
            self.turns[index] = _given(words | turn)
        for decision in (step["decide"] for step in self.steps if "decide" in step):
            decision["call"] = ids.get(decision["call"])


def _described(tools: Iterable[Tool]) -> Data:
    described = {}
    for tool in tools:
        fields: Data = {"real": True, "description": tool.spec.description or None}
        fields |= {"timeout": tool.timeout, "exclusive": tool.exclusive or None}
        fields["needs_approval"] = [] if callable(tool.needs_approval) else tool.needs_approval
        if isinstance(agent := tool.handler, SubAgent):
            budget = _given(msgspec.to_builtins(agent.budget))
            fields["agent"] = {"system_prompt": agent.system_prompt, "budget": budget}
            fields["agent"]["tools"] = _described(agent.tools)
        else:
            fields |= {"schema": tool.spec.input_schema, "async": tool.is_async or None}
        described[tool.name] = _given(fields)
    return described


def _declared(hooks: Iterable[Any]) -> list[Data]:
    return [
        {"name": hook_name(hook), "on": event.__name__, "real": True}
        for event, found in register({}, hooks).items()
        for hook in found
    ]


def _changes(order: effects.RunHooks, event: Any) -> Iterator[tuple[str, Any]]:
    """A tool's own approvals, and the choice of a tool, are recorded with the tool."""
    sent = order.event
    if isinstance(event, BeforeToolCallEvent) and (chosen := event.selected_tool):
        named = order.tools.get(event.tool_use.name)
        asks = event.needs_approval or chosen.needs_approval is True
        if asks and not (named and named.needs_approval):
            yield "needs_approval", True
    for key in sent.WRITABLE:
        value = getattr(event, key)
        if value == getattr(sent, key) or key in ("needs_approval", "selected_tool"):
            continue
        if key == "result":
            yield from {"result": value.content, "status": value.status}.items()
        elif key == "tool_use":
            yield key, {value.name: value.input}
        elif key == "stop_response":
            yield key, value and script_of(value.message)
        elif key == "tools":
            kept = [spec for spec in getattr(sent, key) if spec in value]
            yield key, [spec.name for spec in value] if kept == value else specs_of(value)
        else:
            yield key, [*map(script_of, value)] if key == "messages" else value


def _raised(error: BaseException) -> Data:
    known = next(kind for kind in type(error).__mro__ if ERRORS.get(kind.__name__) is kind)
    return {known.__name__: clip(describe(error).removeprefix(f"{known.__name__}: "), 1000)}


def _given(fields: Data) -> Data:
    return {key: value for key, value in fields.items() if value is not None}
