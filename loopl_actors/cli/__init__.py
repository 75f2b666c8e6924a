"""The `loopl` command."""

import io
import signal
import sys

from typer import TyperException

from loopl_actors.cli import terminal
from loopl_actors.protocol.errors import LooplError


def main() -> int:
    """Run the command line. An expected failure is one line on stderr and an exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    # Unwinding stops the run, saves a recording and gives the terminal back as it was.
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    try:
        from loopl_actors.cli.app import app

        return app(prog_name="loopl", standalone_mode=False) or 0
    except KeyboardInterrupt:
        return terminal.INTERRUPTED
    except TyperException as error:
        error.message = terminal.without_passwords(error.message)
        error.show()  # type: ignore[attr-defined]
        return error.exit_code
    except (LooplError, OSError) as error:
        terminal.print_error(str(error))
        return terminal.EXIT_STATUSES.get(type(error), terminal.FAILED)
