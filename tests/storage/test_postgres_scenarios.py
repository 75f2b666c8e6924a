"""Every scenario gives the same trace on PostgreSQL as it does on SQLite."""

import pytest

from loopl_actors.testing import Stage
from tests.soak.kit import ROOT
from tests.support.postgres import execute

SCENARIOS = sorted(ROOT.glob("scenarios/**/*.yaml"))


@pytest.mark.parametrize("path", SCENARIOS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_scenario(path, postgres_url):
    with Stage(path, store=postgres_url) as stage:
        report = stage.play()
    assert report.passed, report
    assert execute(postgres_url, "SELECT count(*) FROM loopl.store_format") == [(1,)]
