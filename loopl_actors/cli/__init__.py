"""The `loopl` command."""

import io
import signal
import sys

from loopl_actors.cli.terminal import FAILED, INTERRUPTED, USAGE, UsageError, print_error
from loopl_actors.protocol.errors import LooplError


def main() -> int:
    """Run the command line. An expected failure is one line on stderr and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    # Unwinding stops the run, saves a recording and gives the terminal back as it was.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        from loopl_actors.cli.app import app

        app(prog_name="loopl")
    except KeyboardInterrupt:
        return INTERRUPTED
    except (LooplError, OSError) as error:
        print_error(str(error))
        return USAGE if isinstance(error, UsageError) else FAILED
    return 0
