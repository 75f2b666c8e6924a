"""The timed workloads, with inputs drawn from a seed. docs/performance.md describes them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from random import Random

from benchmarks import texts, turns
from benchmarks.task_format import Exchange, Step, Task
from benchmarks.turns import Turn

HELLO = Step("warm-up", "Say hello.")
# Each of llama-server's four default slots holds a copy of the tools, and must have room for it.
CROWDED_CONTEXT = 12_288


@dataclass(frozen=True)
class Workload:
    """Tasks to time. With no `warm_up`, the time includes the start of the process.

    If it is `after_cold`, the process finds the cache folder as the `cold` workload left it.
    """

    tasks: Sequence[Task | Turn | texts.Edit | texts.Essay]
    warm_up: list[Step] = field(default_factory=list)
    background: list[Step] = field(default_factory=list)
    kit: str = turns.KIT
    files: dict[str, str] = field(default_factory=dict)
    after_cold: bool = False
    at_once: bool = False
    pause: float = 0
    context: int = 8192
    max_tokens: int = 192  # So that one runaway reply cannot decide a workload.


def share(count: int, scale: float) -> int:
    return max(1, round(count * scale))


def drawn(seed: str) -> list[Turn]:
    """Every turn, row after row. `cold` has the first row to itself, so no side has seen others."""
    rows = Random(seed).sample(list(turns.rows().values()), len(turns.rows()))
    return [Turn(row.id, number) for row in rows for number in range(len(row.prompts))]


def unseen(seed: str, name: str) -> list[Turn]:
    """The rows that `cold` leaves, in an order that is this workload's own."""
    first = drawn(seed)[0]
    return [turn for turn in drawn(f"{seed} {name}") if turn.row != first.row]


def openings(seed: str, name: str) -> list[Turn]:
    return [turn for turn in unseen(seed, name) if turn.number == 0]


def work(seed: str, scale: float) -> Workload:
    return Workload(unseen(seed, "work")[: share(4, scale)], [HELLO], after_cold=True)


def recorded(seed: str, scale: float) -> Workload:
    """`work` again, but before each turn every side is given the same history."""
    live = work(seed, scale)
    tasks = [
        replace(turn, history=[Turn(turn.row, n).recorded() for n in range(turn.number)])
        for turn in live.tasks
    ]
    return replace(live, tasks=tasks)


def cold(seed: str, scale: float) -> Workload:
    return Workload(drawn(seed)[:1])


def restart(seed: str, scale: float) -> Workload:
    return Workload(openings(seed, "restart")[:1], after_cold=True)


def messages(history: list[Exchange]) -> int:
    return sum(2 + 2 * len(turn.calls) for turn in history)


def long(seed: str, scale: float) -> Workload:
    """It starts from a recorded history that fills Strands' window and most of the context."""
    waiting = [replace(turn, conversation="long") for turn in unseen(seed, "long")]
    history = []
    while messages(history) < 40 or waiting[0].number:
        history.append(waiting.pop(0).recorded())
    while messages(history) > 40:
        del history[0]
    warm_up = Step("long", HELLO.prompt, history)
    return Workload(waiting[: share(4, scale)], [warm_up], after_cold=True, pause=10, context=3840)


def busy(seed: str, scale: float) -> Workload:
    first, *others = openings(seed, "busy")
    background = [turn.step for turn in others[: share(8, min(scale, 1))]]
    return Workload([first], [HELLO], background, after_cold=True, context=CROWDED_CONTEXT)


def crowd(seed: str, scale: float) -> Workload:
    tasks = openings(seed, "crowd")[: share(16, min(scale, 1))]
    return Workload(tasks, [HELLO], after_cold=True, at_once=True, context=CROWDED_CONTEXT)


def edit(seed: str, scale: float) -> Workload:
    tasks = texts.edits(Random(f"{seed} edit"), share(1, scale))
    files = {task.path: task.text for task in tasks}
    return Workload(tasks, [HELLO], kit="files", files=files, max_tokens=512)


def chat(seed: str, scale: float) -> Workload:
    """The passage is read in the warm-up, so that a quick read cannot hide slow writing."""
    passage = texts.passage(Random(f"{seed} chat"))
    warm_up = Step("chat", f"{passage}\n\nFor now, answer only with the word OK.")
    prompt = "Now write a long essay for a newcomer on why these rules matter, in your own words."
    tokens = share(160, scale)
    essay = texts.Essay(Step("chat", prompt), words=tokens // 2)
    return Workload([essay], [warm_up], kit="none", max_tokens=tokens)


WORKLOADS: dict[str, Callable[[str, float], Workload]] = {
    make.__name__: make for make in (cold, restart, work, recorded, long, busy, crowd, edit, chat)
}
