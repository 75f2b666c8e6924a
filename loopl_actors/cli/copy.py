"""`loopl copy`."""

import sys
from typing import Annotated

from typer import Argument

from loopl_actors.cli.terminal import write


def copy(
    source: Annotated[str, Argument(metavar="SOURCE", help="A file, or a postgresql:// URL.")],
    target: Annotated[str, Argument(metavar="TARGET", help="A new file, or an empty database.")],
) -> None:
    """Copy a whole store, as from SQLite to PostgreSQL.

    Stop the daemons that use it first. If the copy is interrupted, the target stays empty.
    """
    from loopl_actors.storage import locate
    from loopl_actors.storage.copy import copy_store

    counts = copy_store(source, target)
    shown = ", ".join(f"{name}: {counts[name]:,}" for name in ("conversations", "messages", "runs"))
    write(sys.stdout, f"Copied the store to {locate(target)} ({shown}).\n")
