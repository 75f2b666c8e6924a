"""Writing to the terminal, usage errors and exit statuses."""

import contextlib
import os
import sys
from collections.abc import Iterator
from typing import IO

from loopl_actors.protocol.content import printable
from loopl_actors.protocol.errors import LooplError

FAILED, USAGE, HALTED, TRY_AGAIN, TOO_LATE, INTERRUPTED, PIPE_CLOSED = 1, 2, 3, 4, 5, 130, 141


class UsageError(LooplError):
    """The command line, or a file that it names, is wrong. Nothing was run."""


class TryAgainError(LooplError):
    """There is no daemon, or it has no final result for now."""


class TooLateError(LooplError):
    """What the command is meant for has stopped waiting or running."""


EXIT_STATUSES: dict[type, int] = {
    UsageError: USAGE,
    TryAgainError: TRY_AGAIN,
    TooLateError: TOO_LATE,
}


@contextlib.contextmanager
def as_usage_errors() -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError, OSError) as error:
        raise UsageError(str(error)) from None


def one_line(text: str) -> str:
    return " ".join(filter(None, map(str.strip, text.splitlines())))


def print_error(message: str) -> None:
    print(f"loopl: {printable(one_line(without_passwords(message)))}", file=sys.stderr)


def without_passwords(message: str) -> str:
    """An error may quote an argument, and that may be a store's URL in the wrong place."""
    for word in sys.argv[1:]:
        if "://" in word and word in message:
            from loopl_actors.tools.redaction import masked

            message = message.replace(word, masked(word))
    return message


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
