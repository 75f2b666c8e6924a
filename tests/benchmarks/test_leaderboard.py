"""Scoring conversations with the leaderboard's own back ends and checks."""

import ast

from benchmarks import bfcl, multi_turn
from benchmarks.task_format import CONVERSATION

ROW = "multi_turn_base_122"  # Places an order, reads it, cancels it and logs out.


def right_calls(row):
    def call(source):
        node = ast.parse(source, mode="eval").body
        return node.func.id, {given.arg: ast.literal_eval(given.value) for given in node.keywords}

    return [list(map(call, turn)) for turn in row.answers]


def test_a_turn_needs_the_right_state_and_the_expected_results():
    row = multi_turn.rows()[ROW]
    order, read, cancel, leave = right_calls(row)
    assert multi_turn.score(row, [order, read, cancel, leave]) == [True] * 4
    other = [("get_account_info", {})]
    assert multi_turn.score(row, [order, other, cancel, leave]) == [True, False, True, True]
    assert multi_turn.score(row, [order, read, other, leave]) == [True, True, False, False]


def test_each_copy_of_the_tools_starts_from_the_state_of_its_row():
    [(name, arguments)] = right_calls(multi_turn.rows()[ROW])[0]
    token, results = CONVERSATION.set(ROW), []
    for _ in range(2):
        tools = {tool.name: tool.function for tool in multi_turn.kit("TradingBot")}
        results.append([tools[name](**arguments), tools[name](**arguments)])
    CONVERSATION.reset(token)
    assert results[0] == results[1] and results[0][0] != results[0][1]


def test_the_reported_rows_are_even_and_apart_from_those_for_tuning():
    tune, report = (
        [row for name in multi_turn.BACK_ENDS for row in multi_turn.sample(split, name)]
        for split in ("tune", "report")
    )
    assert not {row.id for row in tune} & {row.id for row in report}
    assert all(bfcl.number(row.id) % 2 == 0 for row in tune + report)
    assert sum(len(row.prompts) for row in report) == 81
