"""An agent whose work is saved as a scenario."""

import os
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from loopl_actors.actors.messages import Envelope, StartOrAttach
from loopl_actors.actors.supervisor import Supervisor
from loopl_actors.agent import Agent
from loopl_actors.cycle.effects import StartTimer
from loopl_actors.protocol.commands import Command
from loopl_actors.protocol.config import AgentConfig
from loopl_actors.protocol.model import Model
from loopl_actors.protocol.tool import Tool
from loopl_actors.runtime.children import Child
from loopl_actors.runtime.clock import Clock, SystemClock
from loopl_actors.runtime.job import Job
from loopl_actors.testing.record.scripts import Data, describe_model
from loopl_actors.testing.record.tap import Recorder
from loopl_actors.testing.scenario.file import VERSION, parse
from loopl_actors.testing.scenario.report import brief, show
from loopl_actors.testing.scenario.stage import replay
from loopl_actors.testing.scenario.trace import Entry, Pattern
from loopl_actors.testing.scenario.yaml_reader import ScenarioError
from loopl_actors.testing.scenario.yaml_writer import flow, save
from loopl_actors.tools.decorator import by_name

WATCHED = (
    "ModelCalled",
    "ModelFallback",
    "ApprovalNeeded",
    "ResultNeeded",
    "ToolStarted",
    "ToolFinished",
    "Throttle",
)
UNFAITHFUL = (
    "# This is the real run's trace. A replay of the script alone differs, as it does if the run\n"
    "# relied on a conversation manager or on suspended runs, which a file cannot hold.\n"
)


class _RecordedSupervisor(Supervisor):
    """Shows a recorder each command that it takes and each job that it sends."""

    def __init__(self, recorder: Recorder, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._recorder, send = recorder, self._children.send

        def send_tracked(child: type[Child[Any]], job: Job[Any]) -> None:
            recorder.track(job)
            send(child, job)

        self._children.send = send_tracked  # type: ignore[method-assign]

    def on_receive(self, message: object) -> None:
        if isinstance(message, Command | StartOrAttach):
            self._recorder.command(message)
        elif isinstance(message, Envelope):
            self._recorder.command(message.command)
        elif isinstance(message, Job) and isinstance(message.message, StartTimer):
            self._recorder.stamp(message.owner.conversation)
        super().on_receive(message)


class RecordingAgent(Agent):
    """An `Agent` that, once it is shut down, writes all that it did to a scenario file.

    The file holds the text of every prompt, reply and result, and the size of each image. If
    nothing was sent, there is none.
    Raises `OSError` at once if `path` cannot be written.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        model: Model,
        *,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        system_prompt: str = "",
        hooks: Iterable[Any] = (),
        config: AgentConfig = AgentConfig(),  # noqa: B008
        clock: Clock | None = None,
        **options: Any,
    ) -> None:
        self._path = Path(path).resolve()
        _check_writable(self._path)
        named, inner = list(by_name(tools).values()), clock or SystemClock()
        hooks = list(hooks)
        self._recorder: Recorder | None = Recorder(inner, config, named, hooks)
        self._model, self._saving = model, threading.Lock()
        self._head = {"config": _settings(config), "system_prompt": system_prompt}
        options |= {"system_prompt": system_prompt, "clock": inner}
        self._start_supervisor = partial(_RecordedSupervisor.start, self._recorder)
        try:
            super().__init__(model, tools=named, hooks=hooks, config=config, **options)
        except BaseException:
            inner.close()
            raise
        self._named: dict[str, Model] = dict(options.get("models") or {})
        self.subscribe(self._recorder, states=True)

    def shutdown(self, drain: float = 0) -> None:
        super().shutdown(drain)
        with self._saving:
            recorder, self._recorder = self._recorder, None
            if recorder and recorder.steps:
                self._save(recorder)

    def _save(self, recorder: Recorder) -> None:
        recorder.finish()
        script = {"loopl": VERSION, **self._head, **describe_model(self._model)}
        script["models"] = {name: describe_model(model) for name, model in self._named.items()}
        script |= {"tools": recorder.tools, "hooks": recorder.hooks}
        script |= {"model": recorder.turns, "steps": recorder.steps, "watch": WATCHED}
        text = "".join(f"{line}\n" for line in _block(script, ""))
        real = _expected(recorder.trace.entries, recorder)
        self._write(text, real)
        # Concurrent work may end in another order in a replay, so the replay's order is saved.
        try:
            replayed = _expected(replay(parse(self._path, text)).trace, recorder)
        except ScenarioError:
            replayed = []
        if _comparable(real) == _comparable(replayed):
            self._write(text, replayed)
        else:
            self._write(text + UNFAITHFUL, real)

    def _write(self, script: str, expect: list[Pattern]) -> None:
        entries = "".join(f"  - {show(pattern)}\n" for pattern in expect)
        save(self._path, f"{script}expect:\n{entries}".encode())


def _check_writable(path: Path) -> None:
    try:
        if path.exists():
            path.open("ab").close()
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise type(error)(error.errno, error.strerror, str(path)) from None


def _expected(entries: list[Entry], recorder: Recorder) -> list[Pattern]:
    """A tick's id is left out, since its time is a little different in a replay."""
    kept = {*WATCHED, "Finished", "ForceStop"}
    patterns = brief([entry for entry in entries if entry.kind in kept], times=False)
    for pattern in patterns:
        if recorder.is_tick(pattern.fields.get("run", "")):
            del pattern.fields["run"]
    return patterns


def _comparable(expect: list[Pattern]) -> Counter[str]:
    """The entries except model requests, which differ if a replay cuts the window elsewhere."""
    return Counter(show(pattern) for pattern in expect if pattern.kind != "ModelCalled")


def _settings(config: msgspec.Struct) -> Data:
    """The settings that differ from their defaults."""
    default, changed = type(config)(), {}
    for key, value in msgspec.structs.asdict(config).items():
        if value != getattr(default, key) and key != "conversation_manager":
            changed[key] = _settings(value) if isinstance(value, msgspec.Struct) else value
    return changed


def _block(data: Data, indent: str) -> Iterator[str]:
    """The script, with a line for each tool, call, hook, turn and step."""
    for key, value in data.items():
        if key == "tools" and value:
            yield f"{indent}{key}:"
            for name, tool in value.items():
                yield f"{indent}  {flow(name)}:"
                yield from _block(tool, indent + "    ")
        elif key == "agent":
            yield from [f"{indent}{key}:", *_block(value, indent + "  ")]
        elif key in ("calls", "hooks", "model", "steps") and value and isinstance(value, list):
            yield f"{indent}{key}:"
            items = (flow(item)[1:-1] if key == "steps" else flow(item) for item in value)
            yield from (f"{indent}  - {item}" for item in items)
        elif (
            value
            or key in ("budget", "vision", "schema")
            or (key, value) in (("needs_approval", []), ("state", {}))
        ):
            yield f"{indent}{key}: {flow(value)}"
