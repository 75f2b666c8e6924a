"""The two tables are complete, and the manual's diagrams show them as they are."""

from typing import get_args

import pytest

from docs import diagrams
from loopl_actors.cycle import state, tool_call
from loopl_actors.cycle.call_table import STAGES
from loopl_actors.cycle.run_table import PHASES
from loopl_actors.protocol.records import Stage


def test_the_diagrams_are_the_tables():
    assert diagrams.PAGE.read_text() == diagrams.redrawn(), "run: python -m docs.diagrams"


@pytest.mark.parametrize(
    ("table", "rows", "outcomes"),
    [(PHASES, state.Phase, state.Outcome), (STAGES, Stage, tool_call.Outcome)],
)
def test_every_row_exists_and_is_led_to_and_every_outcome_leads_somewhere(table, rows, outcomes):
    arrows = [arrow for row in table.values() for arrow in row.then.items()]
    assert set(table) == set(rows) == {next(iter(rows)), *(target for _, target in arrows)}
    assert {o for o, _ in arrows} == {o for part in get_args(outcomes) for o in get_args(part)}
