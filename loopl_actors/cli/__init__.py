"""The `loopl` command."""

from loopl_actors.cli.terminal import FAILED, INTERRUPTED, USAGE, UsageError, complain
from loopl_actors.protocol.errors import LooplError


def main() -> int:
    """Run the command line. An expected failure is one line on stderr and an exit status."""
    try:
        from loopl_actors.cli.app import app

        app(prog_name="loopl")
    except KeyboardInterrupt:
        return INTERRUPTED
    except (LooplError, OSError) as error:
        complain(str(error))
        return USAGE if isinstance(error, UsageError) else FAILED
    return 0
