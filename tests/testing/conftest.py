import textwrap

import pytest


@pytest.fixture
def write(tmp_path):
    """Saves a scenario. The version goes on line 1, so the text starts on line 2."""

    def write(text, name="scenario.yaml"):
        path = tmp_path / name
        path.write_text("loopl: 1\n" + textwrap.dedent(text).lstrip("\n"), "utf-8")
        return path

    return write
