"""The way out to the terminal, and the statuses that a command ends with."""

import json
import os
import re
import sys
from typing import IO

from loopl_actors.protocol.errors import LooplError

FAILED, USAGE, HALTED, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 130, 141

# Controls other than tab and newline, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class UsageError(LooplError):
    """The command line, or a file that it names, is wrong. Nothing was run."""


def printable(text: str) -> str:
    r"""Text that a terminal shows and never obeys: ESC becomes `\u001b`, and CR is dropped.

    The escapes are JSON's, so encoded JSON keeps its meaning. Give rich the result as a `Text`,
    since it reads markup in a `str`.
    """
    return _UNSAFE.sub(lambda found: json.dumps(found[0])[1:-1], text.replace("\r", ""))


def one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.splitlines())))


def complain(message: str) -> None:
    print(f"loopl: {printable(one_line(message))}", file=sys.stderr)


def can_ask(screen: IO[str]) -> bool:
    """Whether someone can see a question on this stream and type an answer."""
    return os.isatty(0) and screen.isatty()


def write(stream: IO[str], text: str) -> None:
    """Write now. If the reader has gone, as `head` does, end the command without a word."""
    try:
        stream.write(printable(text))
        stream.flush()
    except OSError as error:
        # What is still buffered would fail again when the interpreter exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if isinstance(error, BrokenPipeError):
            raise SystemExit(PIPE_CLOSED) from None
        raise LooplError(f"cannot write the output ({error.strerror}); send it elsewhere") from None
