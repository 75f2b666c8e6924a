"""Makes pytest collect scenario files. It loads the rest only in a project that has one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from loopl_actors.testing.mark import is_scenario


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "rewrite the expected trace of each scenario file that differs"
    parser.getgroup("loopl").addoption("--loopl-update", action="store_true", help=about)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return ScenarioFile.from_parent(parent, path=file_path) if is_scenario(file_path) else None


@pytest.fixture
def loopl_tools() -> list[Any]:
    """Override this in a conftest.py, to replay the scenarios below it against real tools."""
    return []


@pytest.fixture
def loopl_hooks() -> list[Any]:
    """Override this in a conftest.py, to replay the scenarios below it against real hooks."""
    return []


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield ScenarioTest.from_parent(self, name=self.path.stem, callobj=_replay)


class ScenarioTest(pytest.Function):
    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def _replay(request: pytest.FixtureRequest, loopl_tools: list[Any], loopl_hooks: list[Any]) -> None:
    from loopl_actors.testing import ScenarioError, replay
    from loopl_actors.testing.scenario import load

    try:
        scenario = load(request.path)
        if scenario.story.actors:
            pytest.skip("it is for a test that brings its own actors")
        report = replay(scenario, tools=loopl_tools, hooks=loopl_hooks)
        problem = "" if request.config.getoption("loopl_update") and report.update() else report
    except ScenarioError as error:
        problem = str(error)
    if str(problem):
        pytest.fail(str(problem), pytrace=False)
