"""What happened in a scenario, as plain entries, and what a file expects of them."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import count
from typing import Any, NamedTuple, Self

import msgspec
from ruamel.yaml.nodes import MappingNode, Node

from loopl_actors.protocol import answers, events
from loopl_actors.protocol.content import Message, ToolResult, ToolUse
from loopl_actors.protocol.image import Image
from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.result import Metrics
from loopl_actors.protocol.times import iso
from loopl_actors.testing.scenario.images import sizes_of
from loopl_actors.testing.scenario.request_diff import changes
from loopl_actors.testing.scenario.script import script_of
from loopl_actors.testing.scenario.yaml_reader import AsTyped, Exact, Part, Reader, is_null, line_of
from loopl_actors.tools.results import to_json

METRICS = " ".join(Metrics.__struct_fields__)
ENDING = f"outcome reason text output | summary stop_reason messages joined cause {METRICS}"
# The fields of each kind of entry. `Kind: value` in a file means the first field, and an update
# writes those before the "|".
ANSWERS = {
    "Refused": "command error |",
    "Decided": "status |",
    "Delivered": "status |",
    "Pending": "tools |",
    "Decisions": "decisions |",
    "Messages": "messages |",
    "ToolState": "state |",
    "Image": "size |",
    "Runs": "runs |",
    "Approvals": "tools |",
    "Schedules": "schedules |",
    "Conversations": "names |",
    "Status": "accepting running queued | states restarts abandoned_threads store_error dormant",
}
KINDS = {
    "Accepted": "run |",
    "State": "state hook model |",
    "CycleStarted": "cycle |",
    "ModelLoading": "| stage",
    "ModelFallback": "name | cause",
    "ModelCalled": "| messages system_prompt tools output_schema changes model",
    "Text": "delta |",
    "Reasoning": "delta |",
    "ToolUseStream": "delta | name call",
    "Discarded": "|",
    "ModelResponded": "stop_reason | duration_s",
    "MessageAdded": "user assistant call results images |",
    "ApprovalNeeded": "name input | call deadline context",
    "ResultNeeded": "name input | call deadline context",
    "ToolStarted": "name input | call",
    "ToolRan": "name | input call context state",
    "ToolProgress": "name message fraction | input call",
    "ToolFinished": "name status result images | input call",
    "HookRan": "event name | tool cancel_message",
    "Throttle": "delay | cause",
    "ContextPressure": "| tokens context_length",
    "ContextReduced": "| tokens_before tokens_after",
    "LoopWarning": "tools repeats |",
    "Finished": ENDING,
    "ForceStop": ENDING,
    "Heard": "event by |",
    "Done": "command |",
} | ANSWERS
COMMON = ("conversation", "run", "parent", "at")
FIELDS = {kind: (*own.replace("|", " ").split(), *COMMON) for kind, own in KINDS.items()}
BRIEF = {kind: own.split("|")[0].split() for kind, own in KINDS.items()}
BRIEF["ModelCalled"] = ["changes", "model"]
TEXTS = ("delta", "text", "result", "user", "assistant", "system_prompt", "run", "conversation")
RANDOM_ID = re.compile(r"[0-9a-f]{17,}$")


class Entry(NamedTuple):
    kind: str
    fields: dict[str, Any]


class Pattern(Part, frozen=True):
    """An expected entry. The fields that it leaves out may be anything."""

    kind: str
    fields: dict[str, Any]

    @classmethod
    def read(cls, reader: Reader, node: Node) -> Self:
        name, value = reader.named(node, "an entry")
        kind = reader.choose(name, KINDS, "kind of entry")
        given = {FIELDS[kind][0]: value}
        if value.tag == "!exact" and isinstance(value, MappingNode):
            reader.fail(value, "the tag !exact is for one text; put it before that text")
        if isinstance(value, MappingNode) or is_null(value):
            pairs = reader.pairs(value, kind)
            given = {reader.choose(key, FIELDS[kind], f"key of {kind}"): v for key, v in pairs}
        fields = {
            k: reader.expected(v, AsTyped if k in TEXTS else Any, k) for k, v in given.items()
        }
        return cls(kind, fields, line=line_of(node))

    def matches(self, entry: Entry) -> bool:
        return self.kind == entry.kind and all(
            fits(value, entry.fields.get(key)) for key, value in self.fields.items()
        )


def fits(wanted: Any, value: Any) -> bool:
    """Equality, except that `...` in text is a wildcard, and JSON text equals its parsed value."""
    if isinstance(wanted, Exact):
        return bool(wanted == value)
    if isinstance(wanted, str):
        return wanted == "..." or (isinstance(value, str) and _fits_text(wanted, value))
    if isinstance(value, str):
        try:
            held = json.loads(value)
        except (ValueError, RecursionError):
            return False
        return not isinstance(held, str) and fits(wanted, held)
    if isinstance(wanted, list) and isinstance(value, list):
        return len(wanted) == len(value) and all(map(fits, wanted, value))
    if isinstance(wanted, dict) and isinstance(value, dict):
        return wanted.keys() == value.keys() and all(fits(wanted[k], value[k]) for k in wanted)
    return bool(wanted == value) and isinstance(wanted, bool) == isinstance(value, bool)


def exactly(value: Any) -> Any:
    """A pattern that matches only this value: a `...` in its text is no wildcard."""
    if isinstance(value, dict):
        return {key: exactly(each) for key, each in value.items()}
    if isinstance(value, list):
        return [exactly(each) for each in value]
    return Exact(value) if isinstance(value, str) and "..." in value else value


def _fits_text(wanted: str, text: str) -> bool:
    head, *rest = re.split(r"\.{3,}", wanted)
    if not rest or not text.startswith(head):
        return wanted == text
    position = len(head)
    for piece in rest[:-1]:
        if (position := text.find(piece, position)) < 0:
            return False
        position += len(piece)
    return text[position:].endswith(rest[-1])


def _summary(message: Message) -> dict[str, Any]:
    """A message as a trace shows it: as a script writes it, but with only the names of calls."""
    parts = script_of(message) | {"call": [use.name for use in message.tool_uses]}
    return {key: value for key, value in parts.items() if value}


class Trace:
    """The entries so far. Random ids are replaced by names that are the same in every replay."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._names: dict[str, str] = {}
        self._ids: dict[str, str] = {}
        self._unused: dict[str, Iterator[str]] = {}
        # By conversation: its latest request, the entries of its messages, and its results.
        self._requests: dict[str, ModelRequest] = {}
        self._windows: dict[str, dict[int, dict[str, Any]]] = {}
        self._results: defaultdict[str, set[str]] = defaultdict(set)

    def name(self, given: str) -> str:
        """`r1` for the first run, and `research/1` for the first sub-agent called `research`."""
        if given not in self._names:
            stem, name = RANDOM_ID.sub("", given), given
            if stem != given and stem[-1:] in ("", "/"):
                names = self._unused.setdefault(stem, (f"{stem or 'r'}{n}" for n in count(1)))
                name = next(name for name in names if name not in self._ids)
            self._names[given], self._ids[name] = name, given
        return self._names[given]

    def id_of(self, name: str) -> str:
        return self._ids.get(name, name)

    def add(self, kind: str, at: float, conversation: str = "", run: str = "", **own: Any) -> None:
        whose = {"conversation": self.name(conversation) or None, "run": self.name(run) or None}
        self.entries.append(Entry(kind, own | whose | {"at": round(at, 6)}))

    def of_request(self, request: ModelRequest) -> dict[str, Any]:
        """The fields of `ModelCalled`. Entries share their messages, which saves memory."""
        name, known = request.conversation, self._windows.get(request.conversation, {})
        window = {id(m): known.get(id(m)) or _summary(m) for m in request.messages}
        before, self._requests[name] = self._requests.get(name), request
        self._windows[name] = window
        return {
            "messages": [window[id(message)] for message in request.messages],
            "system_prompt": request.system_prompt,
            "tools": [spec.name for spec in request.tools],
            "output_schema": request.output_schema,
            "changes": msgspec.to_builtins(changes(before, request, self._results[name])),
        }

    def add_message(self, message: Any, at: float) -> None:
        """Add an event or an answer."""
        kind = type(message).__name__
        own = msgspec.json.decode(to_json(self._fields(message)))
        if isinstance(message, events.ToolFinished):
            self._results[message.conversation].add(own["result"])
        if isinstance(message, events.Event):
            own |= {"conversation": message.conversation, "run": message.run_id}
            own["parent"] = message.parent and self.name(message.parent.conversation)
        self.add("State" if kind == "StateChanged" else kind, at, **own)

    def _fields(self, message: Any) -> dict[str, Any]:
        match message:
            case events.StateChanged(state, detail):
                return {
                    "state": state,
                    "model" if state == "CallingModel" else "hook": detail or None,
                }
            case events.MessageAdded(added):
                return _summary(added)
            case events.ToolUseStream(delta, name, call):
                return {"delta": delta, "name": name, "call": call}
            case events.ToolStarted(use):
                return of_call(use)
            case events.ToolProgress(use, text, fraction):
                return of_call(use) | {"message": text, "fraction": fraction}
            case answers.ToolState(conversation, state):
                return {"conversation": conversation, "state": state}
            case events.ToolFinished(use, ToolResult(_, content, status, images)):
                return of_call(use) | {
                    "status": status,
                    "result": content,
                    "images": sizes_of(images),
                }
            case events.ApprovalNeeded(_, use, deadline) | events.ResultNeeded(use, deadline):
                return of_call(use) | {"deadline": round(deadline, 6), "context": message.context}
            case events.Terminal():
                return self._ending(message)
            case answers.Done(command):
                return {"command": type(command).__name__}
            case answers.Refused(command, error):
                name = getattr(command, "conversation", None) or "default"
                words = str(error).replace(name, self.name(name))
                return {"command": type(command).__name__, "error": words}
            case answers.Messages(conversation, messages):
                return {"conversation": conversation, "messages": [_summary(m) for m in messages]}
            case Image(width=width, height=height):
                return {"size": f"{width}x{height}"}
            case answers.Runs(runs):
                states = {
                    self.name(r.run_id): r.result.outcome if r.result else r.state for r in runs
                }
                return {"runs": [{run: state} for run, state in states.items()]}
            case answers.Schedules(schedules):
                return {"schedules": [{s.schedule_id: iso(s.next_tick)} for s in schedules]}
            case answers.Approvals(calls) | answers.Pending(calls):
                return {"tools": [each.tool_use.name for each in calls]}
            case answers.Decisions(made):
                return {
                    "decisions": [
                        {"name": d.tool_use.name, "allow": d.allow, "by": d.by} for d in made
                    ]
                }
            case answers.Conversations(found):
                return {"names": sorted(self.name(each.conversation) for each in found)}
        own = FIELDS[type(message).__name__][: -len(COMMON)]
        return {key: getattr(message, key) for key in own if key != "run"}

    def _ending(self, event: events.Terminal) -> dict[str, Any]:
        result = event.result
        cause = event.error.__cause__ if isinstance(event, events.ForceStop) else None
        metrics = msgspec.structs.asdict(result.metrics)
        usage = {each.pop("model"): each for each in msgspec.to_builtins(metrics.pop("usage"))}
        plain = ("outcome", "reason", "text", "output", "summary", "stop_reason")
        return {
            **{key: getattr(result, key) for key in plain},
            **{key: value and round(value, 6) for key, value in metrics.items()},
            "usage": usage,
            "messages": [_summary(message) for message in result.messages],
            "joined": self.name(result.run_id) if result.run_id != event.run_id else None,
            "cause": None if cause is None else type(cause).__name__,
        }


def of_call(use: ToolUse) -> dict[str, Any]:
    return {"name": use.name, "input": use.input, "call": use.id}
