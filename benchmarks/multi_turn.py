"""The Berkeley leaderboard's `multi_turn_base`: conversations with tools that keep state.

The rows, the tools' back ends and the checks are the leaderboard's own, loaded from its wheel. We
take the even rows that use one back end, and score every turn where it scores only whole rows.
"""

import importlib
import json
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import count

from benchmarks import bfcl
from benchmarks.task_format import CONVERSATION, Call, Offer

BACK_ENDS = ("GorillaFileSystem", "TradingBot", "TravelAPI", "VehicleControlAPI")
_copies = count()


@dataclass(frozen=True)
class Row:
    id: str
    back_end: str
    state: dict
    prompts: list[str]
    answers: list[list[str]]  # for each turn, the right calls as Python source


@cache
def rows() -> dict[str, Row]:
    answers = bfcl.answers("multi_turn_base")
    return {
        row["id"]: Row(
            row["id"],
            row["involved_classes"][0],
            row["initial_config"],
            [turn[0]["content"] for turn in row["question"]],
            answers[row["id"]],
        )
        for row in bfcl.read("BFCL_v4_multi_turn_base.json")
        if len(row["involved_classes"]) == 1 and bfcl.number(row["id"]) % 2 == 0
    }


def sample(split: str, back_end: str) -> list[Row]:
    """One even row in four is for tuning. The others are kept for the report."""
    return [
        row
        for row in rows().values()
        if row.back_end == back_end and (bfcl.number(row.id) % 8 == 2) == (split == "tune")
    ]


@cache
def leaderboard(module: str):
    if (wheel := str(bfcl.wheel())) not in sys.path:
        sys.path.append(wheel)
    return importlib.import_module(f"bfcl_eval.{module}")


class BackEnd:
    """A new copy of a row's back end, in the row's initial state."""

    def __init__(self, row: Row):
        self.row, self.name = row, f"copy{next(_copies)}"
        self.evaluate([])

    def evaluate(self, source: list[str]) -> list[str]:
        """Run the row's own answers. A model's calls never go this way, which uses `eval`."""
        run = leaderboard("eval_checker.multi_turn_eval.multi_turn_utils")
        row = self.row
        results, self.instances = run.execute_multi_turn_func_call(
            source, row.state, [row.back_end], self.name, row.id
        )
        return results

    def call(self, name: str, arguments: dict) -> str:
        """The result as the leaderboard words it."""
        try:
            result = getattr(self.instances[self.row.back_end], name)(**arguments)
        except Exception as error:
            return f"Error during execution: {error}"
        try:
            return json.dumps(result) if isinstance(result, dict) else str(result)
        except TypeError:
            return str(result)


def kit(back_end: str) -> list[Offer]:
    """A back end's tools. Each conversation is named after a row, and has a copy of its own."""
    copy_for = cache(lambda conversation: BackEnd(rows()[conversation]))

    def offer(described):
        def function(**arguments):
            return copy_for(CONVERSATION.get()).call(described["name"], arguments)

        function.__name__, function.__doc__ = described["name"], described["description"]
        return Offer(function, bfcl.json_schema(described["parameters"]))

    files = leaderboard("constants.executable_backend_config").MULTI_TURN_FUNC_DOC_FILE_MAPPING
    return list(map(offer, bfcl.read(f"multi_turn_func_doc/{files[back_end]}")))


def score(row: Row, made: Sequence[Sequence[Call]]) -> list[bool]:
    """For each turn, whether the state is right and every expected result has been seen."""
    checks = leaderboard("eval_checker.multi_turn_eval.multi_turn_checker")
    actual, expected, seen, passed = BackEnd(row), BackEnd(row), [], []
    for turn, (calls, answer) in enumerate(zip(made, row.answers, strict=True)):
        seen += [actual.call(*call) for call in calls]
        results = expected.evaluate(answer)
        passed.append(
            bool(calls or not answer)
            and checks.state_checker(actual.instances, expected.instances)["valid"]
            and checks.response_checker(seen, results, turn)["valid"]
        )
    return passed
