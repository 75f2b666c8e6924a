"""Makes pytest collect scenario files. It loads the rest only in a project that has one."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import pytest

from loopl_actors.testing.scenario.detect import is_scenario


def pytest_addoption(parser: pytest.Parser) -> None:
    about = "rewrite the expected trace of each scenario file that differs"
    parser.getgroup("loopl").addoption("--loopl-update", action="store_true", help=about)


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> pytest.Collector | None:
    return ScenarioFile.from_parent(parent, path=file_path) if is_scenario(file_path) else None


class _Unset(list[Any]):
    """Marks a fixture that was not overridden, which differs from one that returns `[]`."""


@pytest.fixture
def loopl_tools() -> list[Any]:
    """Override this in a conftest.py, to replay the scenarios below it against real tools."""
    return _Unset()


@pytest.fixture
def loopl_hooks() -> list[Any]:
    """Override this in a conftest.py, to replay the scenarios below it against real hooks."""
    return _Unset()


@pytest.fixture
def loopl_system_prompt() -> str | None:
    """Override this in a conftest.py, to replace the system prompt of the scenarios below it."""
    return None


@pytest.fixture
def loopl_config() -> Any:
    """Override this in a conftest.py with an `AgentConfig`, for the scenarios below it."""
    return None


class ScenarioFile(pytest.File):
    def collect(self) -> Iterator[pytest.Item]:
        yield ScenarioTest.from_parent(self, name=self.path.stem, callobj=_replay)


class ScenarioTest(pytest.Function):
    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, self.name


def _replay(
    request: pytest.FixtureRequest,
    loopl_tools: list[Any],
    loopl_hooks: list[Any],
    loopl_system_prompt: str | None,
    loopl_config: Any,
) -> None:
    from loopl_actors.testing import ScenarioError, replay
    from loopl_actors.testing.scenario.file import load

    real = {"tools": loopl_tools, "hooks": loopl_hooks}
    if all(isinstance(given, _Unset) and not given for given in real.values()):
        real = {}
    try:
        scenario = load(request.path)
        if scenario.spec.actors:
            pytest.skip("it is for a test that brings its own actors")
        report = replay(scenario, **real, system_prompt=loopl_system_prompt, config=loopl_config)
        if report.passed or (request.config.getoption("loopl_update") and report.update()):
            return
        problem = report.with_remedy("pytest --loopl-update")
    except ScenarioError as error:
        problem = str(error)
    pytest.fail(problem, pytrace=False)
