"""Keeps the manual's state diagram current. Run this module to rewrite it."""

import re
from collections import defaultdict
from pathlib import Path

from loopl_actors.cycle.state import State
from loopl_actors.cycle.step import ROWS

PAGE = Path(__file__).parents[2] / "docs" / "architecture.md"


def diagram():
    """Edges from every busy state are drawn once, and those of the hooks' detour not at all."""
    edges = defaultdict(list)
    for row in ROWS:
        if row.states != (State.RUNNING_HOOKS,):
            for source in ["Busy"] if len(row.states) > 1 else row.states:
                for target in row.to:
                    edges[source, target].append(row.message.__name__)
    busy = [s for s in State if s not in (State.IDLE, State.SUSPENDED, State.CANCELLING)]
    lines = ["state Busy {", *(f"    {state}" for state in busy), "}"]
    lines += [f"{a} --> {b}: {', '.join(names)}" for (a, b), names in edges.items()]
    return "```mermaid\nstateDiagram-v2\n" + "".join(f"    {line}\n" for line in lines) + "```"


def updated():
    page, found = re.subn(
        r"```mermaid\nstateDiagram.*?```", diagram(), PAGE.read_text(), flags=re.S
    )
    assert found == 1
    return page


def test_the_diagram_is_the_table():
    assert PAGE.read_text() == updated(), "run: python -m tests.cycle.test_diagram"


if __name__ == "__main__":
    PAGE.write_text(updated())
