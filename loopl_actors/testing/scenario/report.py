"""Compares a trace with what its file expects."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from loopl_actors.protocol.content import clip
from loopl_actors.testing.scenario.file import Scenario
from loopl_actors.testing.scenario.migration import in_first_order
from loopl_actors.testing.scenario.trace import BRIEF, FIELDS, Entry, Pattern, exactly, fits
from loopl_actors.testing.scenario.update import rewrite
from loopl_actors.testing.scenario.yaml_writer import flow

# How far a comparison looks for the place where the two sides agree again.
LOOKAHEAD = 60
# A diff shows this many entries around each change, and no more than so many in all.
CONTEXT, MAX_ROWS, MAX_ROW_CHARS = 2, 80, 600
MAX_FAULTS, MAX_DIFFERENCES, EXCERPT_CHARS = 10, 5, 200


class Row(NamedTuple):
    """One line of the diff. `old` is `None` for an added entry, and `new` for a removed one."""

    old: Pattern | None
    new: Pattern | None

    @property
    def same(self) -> bool:
        return self.old is self.new


@dataclass
class Report:
    """What a replay gave. As text it is a diff with file and line, and empty if it `passed`.

    `trace` has every entry, watched or not. `faults` are where the script did not fit the run,
    or the real agent. A report is true if it passed.
    """

    scenario: Scenario
    trace: list[Entry]
    faults: list[tuple[int, str]]

    @property
    def passed(self) -> bool:
        return not self.faults and all(row.same for row in self._rows)

    def __bool__(self) -> bool:
        return self.passed

    def check(self) -> None:
        """Raise `AssertionError`, with the diff, unless it passed."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(str(self))

    def update(self) -> bool:
        """Make the file expect this trace, unless there are faults. Returns whether it changed."""
        if self.faults or self.passed:
            return False
        rows = [(bool(r.old), show(r.new) if r.new else None, r.same) for r in self._rows]
        rewrite(self.scenario, rows)
        return True

    def with_remedy(self, update: str) -> str:
        """The diff, and how to accept it with the command `update`, unless there are faults."""
        remedy = f"\nCorrect the agent or, if the change is intended, accept it with `{update}`."
        return f"{self}{'' if self.faults else remedy}"

    def __str__(self) -> str:
        path, rows = self.scenario.path, self._rows
        lines = [f"{path}:{line}: {why}" for line, why in self.faults[:MAX_FAULTS]]
        if changed := [index for index, row in enumerate(rows) if not row.same]:
            # An entry that is missing at the end belongs after the last one that is there.
            nearest = (row.old for row in [*rows[changed[0] :], *rows[::-1]] if row.old)
            line = next(nearest, self.scenario.spec).line
            lines.append(f"{path}:{line}: the trace differs (- expected, + happened)")
            shown = sorted({i + step for i in changed for step in range(-CONTEXT, CONTEXT + 1)})
            shown = [index for index in shown if 0 <= index < len(rows)]
            for before, index in zip([shown[0], *shown], shown[:MAX_ROWS], strict=False):
                lines += ["        ..."] * (index - before > 1) + list(_diff(rows[index]))
            lines += [f"        and {len(shown) - MAX_ROWS} more"] * (len(shown) > MAX_ROWS)
        return "\n".join(lines)

    @functools.cached_property
    def _rows(self) -> list[Row]:
        spec = self.scenario.spec
        expected, entries = spec.expect, in_first_order(spec.expect, spec.watched(self.trace))
        briefs, rows, i, j = brief(entries), list[Row](), 0, 0
        while i < len(expected) or j < len(entries):
            if i < len(expected) and j < len(entries) and expected[i].matches(entries[j]):
                rows.append(Row(expected[i], expected[i]))
                i, j = i + 1, j + 1
                continue
            to_i, to_j = _next_agreement(expected, entries, i, j)
            while i < to_i or j < to_j:
                if i < to_i and j < to_j and expected[i].kind == entries[j].kind:
                    old, actual = expected[i], entries[j].fields
                    fields = _corrected(old.fields, {key: actual.get(key) for key in old.fields})
                    rows.append(Row(old, Pattern(old.kind, fields)))
                    i, j = i + 1, j + 1
                elif to_i - i >= to_j - j:
                    rows.append(Row(expected[i], None))
                    i += 1
                else:
                    rows.append(Row(None, briefs[j]))
                    j += 1
        return rows


def _next_agreement(
    expected: list[Pattern], entries: list[Entry], i: int, j: int
) -> tuple[int, int]:
    for distance in range(1, LOOKAHEAD if i < len(expected) and j < len(entries) else 0):
        for to_i in range(i, min(i + distance + 1, len(expected))):
            to_j = j + distance - (to_i - i)
            if to_j < len(entries) and expected[to_i].matches(entries[to_j]):
                return to_i, to_j
    return min(i + LOOKAHEAD, len(expected)), min(j + LOOKAHEAD, len(entries))


def _corrected(wanted: Any, value: Any) -> Any:
    """`wanted`, with only the parts that do not match replaced by those of `value`."""
    if fits(wanted, value):
        return wanted
    if isinstance(wanted, dict) and isinstance(value, dict):
        return {key: _corrected(wanted.get(key, ...), each) for key, each in value.items()}
    if isinstance(wanted, list) and isinstance(value, list) and len(wanted) == len(value):
        return list(map(_corrected, wanted, value))
    return exactly(value)


def brief(entries: list[Entry], times: bool = True) -> list[Pattern]:
    """Patterns of the entries' main fields. Run, conversation and time are added where needed."""
    several = len({entry.fields["run"] for entry in entries} - {None}) > 1
    patterns, now = [], 0
    for kind, values in entries:
        keys = BRIEF[kind] + ["run"] * several + ["at"] * (times and values["at"] != now)
        keys += ["conversation"] * (values["conversation"] != "default")
        fields = {key: values[key] for key in keys if values.get(key) is not None}
        patterns.append(Pattern(kind, exactly(fields)))
        now = values["at"]
    return patterns


def show(pattern: Pattern) -> str:
    value: Any = pattern.fields
    if list(value) == [first := FIELDS[pattern.kind][0]] and value[first] is not None:
        value = value if isinstance(value[first], dict) else value[first]
    return f"{pattern.kind}: {flow(value)}" if pattern.fields else pattern.kind


def _diff(row: Row) -> Iterator[str]:
    if row.old:
        yield f"{row.old.line:>5} {' ' if row.same else '-'} {_short(row.old)}"
    if row.new and not row.same:
        yield f"{'':>5} + {_short(row.new)}"
        if row.old and max(len(show(row.old)), len(show(row.new))) > EXCERPT_CHARS:
            found = list(_differences("", row.old.fields, row.new.fields))
            yield from (f"{'':>5} ? {line}" for line in found[:MAX_DIFFERENCES])


def _differences(place: str, old: Any, new: Any) -> Iterator[str]:
    """Where two long entries differ, which their shortened lines may not show."""
    if isinstance(old, list) and isinstance(new, list):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            inner = f"{place}.{flow(key)}" if place else key
            yield from _differences(inner, old.get(key, ...), new.get(key, ...))
    elif old != new:
        texts = ["nothing" if value is ... else flow(value) for value in (old, new)]
        unlike = (i for i, (a, b) in enumerate(zip(*texts, strict=False)) if a != b)
        start = max(next(unlike, 0) - EXCERPT_CHARS // 2, 0)
        was, now = (text[start : start + EXCERPT_CHARS] for text in texts)
        yield f"{place}{f', from character {start}' * bool(start)}: expected {was} but got {now}"


def _short(pattern: Pattern) -> str:
    return clip(show(pattern), MAX_ROW_CHARS).replace("\n", " ")
