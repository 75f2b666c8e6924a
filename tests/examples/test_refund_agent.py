import shutil
import subprocess
import sys
from pathlib import Path

import pytest

SUITE = Path(__file__).parents[2] / "examples" / "refund_agent"


@pytest.fixture
def suite(tmp_path):
    return shutil.copytree(SUITE, tmp_path / "suite", ignore=shutil.ignore_patterns("__pycache__"))


def run_pytest(folder):
    command = [sys.executable, "-m", "pytest", "-q", "--color=no"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


def test_the_suite_passes(suite):
    assert run_pytest(suite).splitlines()[-1].startswith("5 passed")


def test_the_suite_notices_a_broken_agent(suite):
    shop = suite / "shop.py"
    shop.write_text(shop.read_text().replace('== "refund"', '== "refunds"'))
    output = run_pytest(suite)
    assert "FAILED guest.yaml" in output
    assert output.splitlines()[-1].startswith("1 failed, 4 passed")


def test_the_agent_runs_as_a_program(start):
    assert "Echo: How many euros" in start("refund_agent/shop.py").finish()
