"""Turns of the leaderboard's `multi_turn_base`, each of which can be asked and scored by itself.

They are those of one back end, which has 20 tools. The rows are the even ones that are not for
tuning. A row that goes on to use another back end is taken up to that turn.
"""

import ast
from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from itertools import takewhile

from benchmarks import bfcl, multi_turn
from benchmarks.multi_turn import BackEnd, Row
from benchmarks.task_format import Call, Exchange, Offer, Step

BACK_END = "TradingBot"
KIT = "turns"
STATE: ContextVar[BackEnd] = ContextVar("state")
"""The back end that the tools of the prompt under way work on."""


@cache
def rows() -> dict[str, Row]:
    names = {tool.name for tool in multi_turn.kit(BACK_END)}
    answers, found = bfcl.answers("multi_turn_base"), {}

    def ours(sources):
        return sources and all(source.partition("(")[0] in names for source in sources)

    for row in bfcl.read("BFCL_v4_multi_turn_base.json"):
        id, wanted = row["id"], BACK_END in row["involved_classes"]
        if wanted and bfcl.number(id) % 8 in (0, 4, 6):
            right = list(takewhile(ours, answers[id]))
            prompts = [turn[0]["content"] for turn in row["question"][: len(right)]]
            if right:
                found[id] = Row(id, BACK_END, row["initial_config"], prompts, right)
    return found


def parsed(source: str) -> Call:
    node = ast.parse(source, mode="eval").body
    assert not node.args, f"{source} does not name its arguments"
    return node.func.id, {given.arg: ast.literal_eval(given.value) for given in node.keywords}


@dataclass(frozen=True)
class Turn:
    """A turn, in a conversation that is named after its row unless it says otherwise."""

    row: str
    number: int
    conversation: str = ""
    history: list[Exchange] | None = None

    @property
    def step(self) -> Step:
        prompt = rows()[self.row].prompts[self.number]
        return Step(self.conversation or self.row, prompt, self.history, (self.row, self.number))

    def back_end(self) -> BackEnd:
        """In the state that the right calls of the earlier turns leave."""
        back_end = BackEnd(row := rows()[self.row])
        for sources in row.answers[: self.number]:
            back_end.evaluate(sources)
        return back_end

    def recorded(self) -> Exchange:
        """The turn with the leaderboard's own calls, and their results."""
        back_end = self.back_end()
        calls = map(parsed, rows()[self.row].answers[self.number])
        return Exchange(self.step.prompt, [(call, back_end.call(*call)) for call in calls])

    def passed(self, answer: str, made: Sequence[Call]) -> bool:
        row = rows()[self.row]
        earlier = [list(map(parsed, sources)) for sources in row.answers[: self.number]]
        so_far = replace(row, answers=row.answers[: self.number + 1])
        return bool(answer.strip()) and multi_turn.score(so_far, [*earlier, made])[-1]


def kit() -> list[Offer]:
    def offer(tool):
        def function(**arguments):
            return STATE.get().call(tool.name, arguments)

        function.__name__, function.__doc__ = tool.name, tool.description
        return Offer(function, tool.schema)

    return list(map(offer, multi_turn.kit(BACK_END)))
