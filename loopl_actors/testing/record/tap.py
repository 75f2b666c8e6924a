"""Watches a real agent's commands, events and jobs, and notes them as the parts of a scenario."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import msgspec
from msgspec.structs import replace

from loopl_actors.actors.messages import StartOrAttach
from loopl_actors.cycle import assembler, effects, inputs
from loopl_actors.protocol import commands, events
from loopl_actors.protocol.config import AgentConfig, RunOptions
from loopl_actors.protocol.content import Message, clip
from loopl_actors.protocol.found_tools import FIND_TOOLS, unused_name
from loopl_actors.protocol.hooks import BeforeModelCallEvent
from loopl_actors.protocol.model import DEFAULT_MODEL
from loopl_actors.protocol.stream import Fallback
from loopl_actors.protocol.times import iso
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.clock import Clock
from loopl_actors.runtime.job import Job, PartialReply
from loopl_actors.testing.record import scripts
from loopl_actors.testing.record.scripts import Data, without_none
from loopl_actors.testing.scenario.images import sizes_of
from loopl_actors.testing.scenario.real_checks import hook_name
from loopl_actors.testing.scenario.script import script_of
from loopl_actors.testing.scenario.trace import Trace
from loopl_actors.tools.arguments.binding import BadArgumentsError

# The duration of a model call or a tool that was cut short, so that a replay cuts it too.
UNTIL_STOPPED = 1_000_000


class Recorder:
    """Collects `tools`, `hooks`, `turns` and `steps`. It is called in the supervisor's thread."""

    def __init__(
        self, clock: Clock, config: AgentConfig, tools: Iterable[Tool], hooks: Iterable[Any]
    ) -> None:
        self._clock, self._limits = clock, config.limits
        self.trace, self.tools = Trace(), scripts.describe_tools(tools)
        # The scripts of the tools that the agent has now.
        self._current_tools = dict(self.tools)
        self.turns: list[Data] = []
        self.hooks = scripts.describe_hooks(hooks)
        self.steps: list[Data] = []
        self._began: float | None = None
        self._latest = -1.0
        # By conversation: its top-level parent, its tools' scripts, and its latest `stamp`.
        self._roots: dict[str, str] = {}
        self._scopes: dict[str, Data] = {}
        self._moved: dict[str, float] = {}
        self._added: Counter[str] = Counter()
        self._called: set[str] = set()
        self._open: dict[tuple[str, str], Data] = {}
        self._approvals: dict[str, events.ApprovalNeeded] = {}
        self._started: dict[str, str] = {}
        self._hook_counts: Counter[tuple[str, type]] = Counter()
        # By event: the step that gave it its first hook, from which a replay counts `nth`.
        self._first_added: dict[str, Data] = {}
        self._running: set[tuple[str, str]] = set()
        # By schedule: how far the stamps were ahead of the clock, which its ticks will be too.
        self._schedules: dict[str, float] = {}
        self._accepted: set[tuple[str, str]] = set()
        self._suspended: set[tuple[str, str]] = set()

    def stamp(self, conversation: str, ahead: float = 0) -> float:
        """The time since the start. No two are equal, so that a replay keeps their order."""
        self._latest = round(max(self._latest + 0.001, self._elapsed() + ahead, 0), 3)
        self._moved[self._roots.get(conversation, conversation)] = self._latest
        return self._latest

    def _elapsed(self) -> float:
        self._began = self._clock.now() if self._began is None else self._began
        return self._clock.now() - self._began

    def command(self, command: commands.Command | StartOrAttach) -> None:
        name, conversation = self.trace.name, getattr(command, "conversation", "")
        match command:
            case StartOrAttach(spec=spec) if (conversation, spec.run_id) in self._suspended:
                self._suspended.remove((conversation, spec.run_id))
                step, fields = "prompt", self._prompt(command) | {"run_id": name(spec.run_id)}
            case StartOrAttach(spec=spec):
                if (key := (conversation, spec.run_id)) in self._running or key in self._accepted:
                    return  # A repeated prompt starts no run.
                step, fields = "prompt", self._prompt(command)
            case commands.Resume(chosen) if self._suspended:
                step, fields = "resume", {"conversation": chosen and name(chosen)}
                conversation = chosen or ""
            case commands.Stop(_, run_id):
                step, fields = "stop", {"run_id": run_id and name(run_id)}
            case commands.Decide(approval_id, allow, reason) if approval_id in self._approvals:
                asked = self._approvals[approval_id]
                step, conversation = "decide", asked.conversation
                fields = {"allow": allow, "reason": reason or None, "call": asked.tool_use.id}
                fields |= {"by": command.by, "arguments": command.arguments}
            case commands.Deliver(call, result) if call in self._started:
                step, conversation = "deliver", self._started[call]
                text = clip(result.content, self._limits.max_result_chars)
                fields = {"result": text, "error": result.status == "error" or None, "call": call}
                fields["images"] = sizes_of(result.images)
            case commands.ReplaceMessages(_, messages):
                step, fields = "replace_messages", {"messages": [*map(script_of, messages)]}
                self._called.add(conversation)
            case commands.Forget(more=more):
                step, fields = "forget", {"more": [*map(name, more)] or None}
            case commands.ForgetNotes(scope):
                step, fields = "forget_notes", {"scope": scope}
            case commands.Schedule():
                step, fields = "schedule", self._schedule(command)
            case commands.Unschedule(schedule_id):
                step, fields = "unschedule", {"schedule_id": schedule_id}
            case commands.Shutdown(drain) if self._running or self._schedules:
                step, fields = "shutdown", {"drain": drain or None}
            case commands.AddTool(tool):
                step, script = "add_tool", scripts.describe_tools([tool])[tool.name]
                fields = {"name": tool.name, "tool": script}
                if tool.name not in self._current_tools:
                    self._current_tools[tool.name] = script
            case commands.RemoveTool(removed):
                step, fields = "remove_tool", {"name": removed}
                self._current_tools.pop(removed, None)
            case commands.AddHook(hook):
                self._add_hook(hook)
                return
            case _:
                return
        if conversation not in ("", "default") and step not in ("decide", "deliver"):
            fields["conversation"] = name(conversation)
        fields["at"] = self.stamp(conversation) or None
        self.steps.append({step: without_none(fields)})

    def _add_hook(self, hook: Any) -> None:
        if not self.steps:
            self.hooks += scripts.describe_hooks([hook])
            return
        for script in scripts.describe_hooks([hook]):
            self.steps.append({"add_hook": {"hook": script, "at": self.stamp("")}})
            if all(script["on"] != other["on"] for other in self.hooks):
                self._first_added.setdefault(script["on"], self.steps[-1])

    def _prompt(self, prompt: StartOrAttach) -> Data:
        spec = prompt.spec
        self._running.add((prompt.conversation, spec.run_id))
        name = self.trace.name(spec.run_id)
        return {
            "text": spec.text,
            "run_id": name if name == spec.run_id else None,
            **_keywords(spec, prompt.if_busy, spec.output_schema),
        }

    def is_tick(self, run_id: str) -> bool:
        return run_id.rpartition("@")[0] in self._schedules

    def _schedule(self, command: commands.Schedule) -> Data:
        """Before the first schedule, the replay's clock is set to the real one's time."""
        if not self._schedules:
            at = self.stamp("")
            time = iso((self._began or 0) + at)
            self.steps.append({"set_clock": without_none({"time": time, "at": at or None})})
        ahead = max(self._latest + 0.001 - self._elapsed(), 0)
        self._schedules.setdefault(command.schedule_id, ahead)
        timing = command.timing
        return {
            "text": command.text,
            "schedule_id": command.schedule_id,
            **msgspec.to_builtins(replace(timing, at=None)),
            "once": None if timing.at is None else iso(timing.at),
            "missed": None if command.missed == "once" else command.missed,
            **_keywords(command, command.if_busy, command.output),
        }

    def tell(self, event: events.Event) -> None:
        """Events start the entry of a turn or a call, since one that is stopped may have no job."""
        name = event.conversation
        self.trace.add_message(event, 0)
        self._suspended.discard((name, event.run_id))
        if isinstance(event, events.Accepted) and event.parent and event.sub_agent:
            parent = event.parent.conversation
            self._roots[name] = self._roots.get(parent, parent)
            self._scopes[name] = self._tool(parent, event.sub_agent)["agent"]["tools"]
        match event:
            case events.StateChanged("CallingModel"):
                self.turns.append({"conversation": self.trace.name(name), "takes": UNTIL_STOPPED})
                self._open[name, ""] = self.turns[-1]
            case events.ToolStarted(use) if "agent" not in (tool := self._tool(name, use.name)):
                outcome = {"input": use.input, "takes": UNTIL_STOPPED}
                tool.setdefault("calls", []).append(outcome)
                self._open[name, use.id], self._started[use.id] = outcome, name
            case events.ApprovalNeeded(approval_id, use):
                self._approvals[approval_id] = event
                cases = self._tool(name, use.name).get("needs_approval")
                if isinstance(cases, list) and use.input not in cases:
                    cases.append(use.input)
            case events.MessageAdded():
                self._added[name] += 1
            case events.Accepted():
                self._accepted.add((name, event.run_id))
                if self.is_tick(event.run_id):
                    self.stamp(name, self._schedules[event.run_id.rpartition("@")[0]])
            case events.Terminal(result) if result.suspended:
                self._suspended.add((name, event.run_id))
            case events.Terminal():
                self._running.discard((name, event.run_id))

    def _tool(self, conversation: str, name: str) -> Data:
        scope = self._scopes.get(
            conversation, self._current_tools if name in self._current_tools else self.tools
        )
        # The loop's own tool to find more needs no script.
        tool: Data = {} if name == unused_name(FIND_TOOLS, scope) else scope.setdefault(name, {})
        return tool

    def track(self, job: Job[object]) -> None:
        effect, name, on_reply = job.message, job.owner.conversation, job.on_reply
        began = self._moved.get(self._roots.get(name, name), 0)
        if isinstance(effect, effects.CallModel):
            self._note_history(name, effect.request.messages)
            request = self.trace.of_request(effect.request)
            chosen = None if effect.spec.model_name == DEFAULT_MODEL else effect.spec.model
            asked = {"changes": request["changes"], "model": chosen}
            self.trace.add("ModelCalled", 0, name, effect.spec.run_id, **asked)
            note = partial(self._note_model, name, self._open.pop((name, ""), {}), began)
        elif isinstance(effect, effects.RunTool):
            outcome = self._open.pop((name, effect.use.id), {})
            note = partial(self._note_tool, name, outcome, began)
        elif isinstance(effect, effects.RunHooks) and effect.hooks:
            if isinstance(effect.event, BeforeModelCallEvent):
                self._note_history(name, effect.event.messages)
            self._hook_counts[key := (name, type(effect.event))] += 1
            note = partial(self._note_hooks, effect, self._hook_counts[key])
        else:
            return

        def replied(reply: Any) -> None:
            note(reply)
            on_reply(reply)

        job.on_reply = replied

    def _note_history(self, name: str, messages: Sequence[Message]) -> None:
        """Add a first step that restores the messages from before the recording began."""
        earlier = messages[: max(len(messages) - self._added[name], 0)]
        if earlier and name not in self._called:
            fields = {"conversation": name, "messages": [*map(script_of, earlier)]}
            self.steps.insert(0, {"replace_messages": fields})
        self._called.add(name)

    def _note_model(self, name: str, turn: Data, began: float, reply: Any) -> None:
        if isinstance(reply, PartialReply):
            for event in reply.events:
                if isinstance(event, Fallback):
                    turn.setdefault("fallback", []).append(event.name)
                so_far = turn.get("streamed", assembler.PartialMessage())
                turn["streamed"], _ = assembler.fold(so_far, event)
            return
        turn["takes"] = round(self.stamp(name) - began, 3)
        if reply.error:
            turn["raise"] = scripts.describe_error(reply.error)
            turn["retry_after"] = getattr(reply.error, "retry_after", None)

    def _note_tool(self, name: str, outcome: Data, began: float, reply: Any) -> None:
        if isinstance(reply, PartialReply):
            reports = ({"message": e.message, "fraction": e.fraction} for e in reply.events)
            outcome.setdefault("progress", []).extend(map(without_none, reports))
            return
        outcome["takes"] = round(self.stamp(name) - began, 3)
        if isinstance(reply, inputs.ToolDone):
            content = clip(reply.content, self._limits.max_result_chars)
            if reply.deferred_s:
                outcome["defer"] = reply.deferred_s
            else:
                outcome["error" if reply.failed else "returns"] = content
            outcome |= without_none({"images": sizes_of(reply.images)})
            for change in reply.changes:
                if change.value is msgspec.UNSET:
                    outcome.setdefault("unset", []).append(change.key)
                else:
                    outcome.setdefault("state", {})[change.key] = change.value
            if isinstance(reply.error, BadArgumentsError):
                del outcome["takes"]
                outcome["refused"] = True

    def _note_hooks(self, effect: effects.RunHooks, nth: int, reply: Any) -> None:
        script: Data = {"name": hook_name(effect.hooks[0]), "on": type(effect.event).__name__}
        script |= {"conversation": self.trace.name(effect.event.conversation), "nth": nth}
        if reply.error:
            script["raise"] = scripts.describe_error(reply.error)
        elif changes := dict(scripts.hook_changes(effect, reply.event)):
            script["set"] = changes
        else:
            return
        if step := self._first_added.get(type(effect.event).__name__):
            added = {"add_hook": step["add_hook"] | {"hook": script}}
            self.steps.insert(self.steps.index(step) + 1, added)
        else:
            self.hooks.append(script)

    def finish(self) -> None:
        """Assemble each streamed reply, and give its calls the ids that a replay will."""
        ids: dict[str, str] = {}
        alone = len({turn["conversation"] for turn in self.turns}) == 1
        for index, turn in enumerate(self.turns):
            streamed = turn.pop("streamed", assembler.PartialMessage())
            reply = assembler.assemble(streamed, self._limits.max_argument_depth)
            for use in reply.tool_uses:
                ids[use.id] = f"c{len(ids) + 1}"
            conversation = turn.pop("conversation")
            whose = {} if alone else {"conversation": conversation}
            self.turns[index] = without_none(whose | scripts.describe_reply(reply, streamed) | turn)
        for step in self.steps:
            if fields := step.get("decide") or step.get("deliver"):
                fields["call"] = ids.get(fields["call"])


def _keywords(options: RunOptions, if_busy: str, output: Any) -> Data:
    """What the steps of a prompt and of a schedule have in common."""
    usual = "background" if isinstance(options, commands.Schedule) else "interactive"
    return {
        "if_busy": None if if_busy == "queue" else if_busy,
        **options.options(),
        "budget": options.budget and without_none(msgspec.to_builtins(options.budget)),
        "priority": None if options.priority == usual else options.priority,
        "images": sizes_of(options.images),
        "output": output,
    }
