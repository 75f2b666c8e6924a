"""Writing to the terminal, usage errors and exit statuses."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import IO

from loopl_actors.protocol.content import printable
from loopl_actors.protocol.errors import LooplError

FAILED, USAGE, HALTED, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 130, 141


class UsageError(LooplError):
    """The command line, or a file that it names, is wrong. Nothing was run."""


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(str(error)) from None


def one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.splitlines())))


def print_error(message: str) -> None:
    print(f"loopl: {printable(one_line(message))}", file=sys.stderr)


def can_ask(screen: IO[str]) -> bool:
    """Whether someone can see a question on this stream and type an answer."""
    return os.isatty(0) and screen.isatty()


def write(stream: IO[str], text: str) -> None:
    """Write now. If the pipe is closed, as by `head`, exit with no message."""
    try:
        stream.write(printable(text))
        stream.flush()
    except OSError as error:
        # What is still buffered would fail again when the interpreter exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if isinstance(error, BrokenPipeError):
            raise SystemExit(PIPE_CLOSED) from None
        raise LooplError(f"cannot write the output ({error.strerror}); send it elsewhere") from None


def claim_stdout() -> IO[str]:
    """The real stdout. From here on, what a tool or its children print goes to stderr."""
    real = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    return open(real, "w", encoding="utf-8")
