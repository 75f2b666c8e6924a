"""`loopl replay`."""

import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from loopl_actors.cli.terminal import FAILED, USAGE, UsageError, print_error, write
from loopl_actors.testing.scenario.detect import is_scenario


def replay(
    paths: Annotated[
        list[Path], Argument(metavar="FILE...", help="Scenario files, or folders of them.")
    ],
    tools: Annotated[
        list[Path] | None,
        Option(metavar="FILE.py", help="Run this file's real tools and hooks. Repeatable."),
    ] = None,
    system: Annotated[
        str | None, Option(metavar="TEXT", help="Use this system prompt, and not each file's.")
    ] = None,
    update: Annotated[
        bool, Option("--update", help="Rewrite each expected trace that differs.")
    ] = False,
    trace: Annotated[
        bool, Option("--trace", help="Print all that happens, whether it is watched or not.")
    ] = False,
) -> None:
    """Replay scenarios on a virtual clock, and compare their traces.

    The exit status is 0 if all pass, 1 if one differs and 2 if one is not a valid scenario.
    """
    from loopl_actors.cli.toolfile import load
    from loopl_actors.testing import ScenarioError

    files = list(dict.fromkeys(_files(paths)))
    verdicts: Counter[str] = Counter()
    for file in files:
        # The tools are loaded for each file, so that no state carries over between scenarios.
        real: dict[str, Any] = {"system_prompt": system}
        if tools:
            real["tools"], real["hooks"] = load(tools)
        try:
            verdicts[_replay(file, real, update, trace)] += 1
        except (ScenarioError, OSError) as error:
            print_error(f"{file}: {error.strerror}" if isinstance(error, OSError) else str(error))
            verdicts["invalid"] += 1
    write(sys.stdout, ", ".join(f"{count} {word}" for word, count in verdicts.items()) + "\n")
    raise Exit(USAGE if verdicts["invalid"] else FAILED if verdicts["failed"] else 0)


def _files(paths: list[Path]) -> Iterator[Path]:
    for path in paths:
        found = [path]
        if path.is_dir():
            inside = (file.relative_to(path) for file in path.rglob("*"))
            shown = (path / f for f in inside if not any(part[0] == "." for part in f.parts))
            found = sorted(filter(is_scenario, shown))
        if not found:
            raise UsageError(
                f"{path} holds no .yaml file with the line 'loopl: 1'; name a scenario"
            )
        yield from found


def _replay(file: Path, real: dict[str, Any], update: bool, trace: bool) -> str:
    from loopl_actors.testing.scenario import report, stage
    from loopl_actors.testing.scenario.file import load

    loaded = load(file)
    if loaded.spec.actors:
        write(sys.stdout, f"{file}: skipped, since it is for a test that brings its own actors\n")
        return "skipped"
    outcome = stage.replay(loaded, **real)
    if trace:
        write(sys.stdout, "".join(f"- {report.show(e)}\n" for e in report.brief(outcome.trace)))
    if outcome.passed:
        return "passed"
    updated = update and outcome.update()
    text = str(outcome) if updated else outcome.with_remedy("loopl replay --update")
    write(sys.stdout, f"{text}\n\n")
    return "updated" if updated else "failed"
