import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples"


class Program(subprocess.Popen):
    def expect(self, words):
        """Waits for the next line that has these words, and returns it."""
        seen = []
        for line in self.stdout:
            if words in line:
                return line
            seen.append(line)
        raise AssertionError(f"It ended without {words!r}, after:\n{''.join(seen)}")

    def finish(self, typed=""):
        """Types the last input, and returns the rest of the output."""
        self.stdin.write(typed)
        self.stdin.close()
        rest = self.stdout.read()
        self.wait()
        return rest


@pytest.fixture
def start():
    """Starts an example in a process of its own, with the model of `scripted_host.py`."""
    with contextlib.ExitStack() as stack:

        def start(example, *arguments, **variables):
            program = Program(
                [sys.executable, HERE / "scripted_host.py", EXAMPLES / example, *arguments],
                env=os.environ | variables,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
            )
            stack.enter_context(program)
            stack.callback(program.kill)
            return program

        yield start
