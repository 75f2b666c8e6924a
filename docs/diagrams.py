"""Draws the diagrams of architecture.md from the two tables. Run: python -m docs.diagrams"""

import re
from collections import defaultdict
from pathlib import Path

from loopl_actors.cycle.call_table import STAGES
from loopl_actors.cycle.run_table import PHASES

PAGE = Path(__file__).with_name("architecture.md")


def diagram(table) -> str:
    """A Mermaid diagram with one arrow for each pair of rows, labelled with its outcomes."""
    first, *_, last = table
    outcomes = defaultdict(list)
    for source, row in table.items():
        for outcome, target in row.then.items():
            outcomes[f"{source.name} --> {target.name}"].append(outcome)
    arrows = [f"{arrow}: {' / '.join(labels)}" for arrow, labels in outcomes.items()]
    lines = ["stateDiagram-v2", f"[*] --> {first.name}", *arrows, f"{last.name} --> [*]"]
    return "```mermaid\n" + "\n    ".join(lines) + "\n```"


def redrawn() -> str:
    """The page with both of its diagrams drawn anew."""
    head, between, tail = re.split(r"(?s)```mermaid\nstateDiagram.*?```", PAGE.read_text())
    return head + diagram(PHASES) + between + diagram(STAGES) + tail


if __name__ == "__main__":
    PAGE.write_text(redrawn())
