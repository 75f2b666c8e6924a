"""For each feature, the run to time and what the agent holds before it, both by a size."""

import contextlib
import itertools
import queue
import random
import threading
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.features.tools import KITS, hide
from benchmarks.search import prose
from loopl_actors import (
    Agent,
    FallbackModel,
    Image,
    Message,
    ModelUnavailableError,
    Prompt,
    Schedule,
    ToolUse,
    events,
)
from loopl_actors.testing import ScriptedModel
from tests.support.pictures import noise, saved

ANSWER, PATIENCE_S = "Done.", 60


class Heard(queue.SimpleQueue):
    """A recipient that keeps the events that a sender has to act on."""

    def tell(self, message):
        if isinstance(message, events.ResultNeeded | events.Terminal):
            self.put(message)

    def take(self):
        return self.get(timeout=PATIENCE_S)


def messages(count):
    rng, roles = random.Random(0), itertools.cycle(("user", "assistant"))
    return [Message(next(roles), prose(rng, 12)) for _ in range(count)]


def add_schedules(agent, size):
    for number in range(size):
        agent.supervisor.tell(Schedule("Check in.", f"reader-{number}", every=86_400))
    assert len(agent.schedules()) == size


def add_waiting_runs(agent, size):
    heard = Heard()
    for number in range(size):
        agent.supervisor.tell(Prompt("Ask.", f"customer-{number}", heard))
    assert all(isinstance(heard.take(), events.ResultNeeded) for _ in range(size))


def add_history(agent, size):
    agent.replace_messages("default", messages(size))


def add_notes(agent, size):
    for first in range(0, size, 50):
        notes = messages(size)[first : first + 50]
        agent("\n".join(note.text for note in notes), conversation=f"notes-{first}")


def add_background_runs(agent, size):
    for number in range(size):
        agent.supervisor.tell(Prompt("Think.", f"job-{number}", priority="background"))
    while agent.status().states.get("CallingModel") != size:
        pass


@dataclass
class Case:
    """A run that makes `call(size)`, if any, and then answers. `usual` is the smaller size."""

    name: str
    unit: str
    usual: int
    kit: str = "plain"
    call: Callable[[int], ToolUse | None] = lambda size: ToolUse("add", {"a": 1, "b": 2})
    fill: Callable[[Agent, int], None] = lambda agent, size: None
    window: Callable[[int], int] = lambda size: 10
    images: Callable[[int], int] = lambda size: 0
    pieces: Callable[[int], int] = lambda size: 1
    hooked: bool = False
    scheduled: bool = False
    falls_back: bool = False
    in_run: bool = True

    def reply(self, size, answered):
        """What the model says to the prompt, or once its call is `answered`."""
        return [ANSWER] * self.pieces(size) if answered else self.call(size)

    def pictures(self, size):
        """Each takes 200 kB."""
        return [Image(saved(noise(seed, (256, 256)))) for seed in range(self.images(size))]

    @contextlib.contextmanager
    def agent(self, size, store):
        released = threading.Event()

        def script(request):
            if request.conversation.startswith("job-"):
                released.wait()
            last = request.messages[-1]
            if request.conversation.startswith("notes-") and not last.tool_results:
                notes = request.messages[0].text.split("\n")
                return [ToolUse("keep_note", {"text": note}) for note in notes]
            return self.reply(size, bool(last.tool_results))

        model = ScriptedModel(script, context_length=32_768)
        if self.falls_back:
            model = FallbackModel(ScriptedModel(lambda _: ModelUnavailableError()), model)
        tools, hooks = KITS[self.kit](size), [hide] * self.hooked
        with Agent(model, tools=tools, hooks=hooks, store=store) as agent:
            try:
                self.fill(agent, size)
                yield agent
            finally:
                released.set()


def _same(size):
    return size


def _dim(size):
    return ToolUse("light_7", {"level": 2})


_notes = itertools.count()
CASES = [
    Case("A run with one call", "messages in the window", 40, window=_same),
    Case(
        "A schedule and its tick", "others", 100, fill=add_schedules, scheduled=True, in_run=False
    ),
    Case(
        "A deferred call and `Deliver`",
        "others waiting",
        100,
        "question",
        lambda size: ToolUse("ask_user", {"question": "Which one?"}),
        add_waiting_runs,
    ),
    Case("Tool state", "kB", 9, "state", lambda size: ToolUse("restock", {"items": size * 11})),
    Case("Tool search", "tools", 200, "lights", _dim),
    Case("The same, under a hook that hides some", "tools", 200, "lights", _dim, hooked=True),
    Case(
        "An offer and `recall`",
        "messages",
        1000,
        "recall",
        lambda size: ToolUse("recall", {"query": "w3 w50 w700"}),
        add_history,
    ),
    Case(
        "An offer and `keep_note`",
        "notes",
        100,
        "memory",
        lambda size: ToolUse("keep_note", {"text": f"Parcel {next(_notes)} is late."}),
        add_notes,
    ),
    Case("Images", "of 200 kB", 1, images=_same),
    Case("Fallback", "pieces of reply", 100, pieces=_same, falls_back=True, in_run=False),
    Case("Priority", "background runs", 10, fill=add_background_runs, in_run=False),
]
