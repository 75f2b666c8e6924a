"""The scripts that lead from each format of the store to the next.

A new store is an empty database that has had them all. So to change the schema, add a file
`format-N-topic.sql` here, and put a new table in `storage/copy.py`. A format that has been released
never changes. Both databases run that file, which uses SQLite's names for types. What is for one of
them alone goes in `format-N-topic.sqlite.sql` or `format-N-topic.postgres.sql`, which runs next.
"""

import re
from collections.abc import Callable
from importlib import resources
from typing import Literal

from loopl_actors.protocol.errors import StoreError

APPLICATION_ID = int.from_bytes(b"lopl")
_FILES = sorted(
    (int(named[1]), named[2], named[3] or "", file.read_text("utf-8"))
    for file in resources.files(__name__).iterdir()
    if (named := re.fullmatch(r"format-(\d+)([^.]*)(?:\.(\w+))?\.sql", file.name))
)
FORMAT = _FILES[-1][0]


def scripts(
    database: Literal["sqlite", "postgres"], translate: Callable[[str], str] = str
) -> list[tuple[int, str]]:
    """A database's scripts in order, each with its format. The shared ones pass `translate`."""
    return [
        (number, script if only else translate(script))
        for number, _, only, script in _FILES
        if only in ("", database)
    ]


def too_new(store: object, found: int) -> StoreError:
    return StoreError(
        f"{store} has store format {found}, but this release reads up to {FORMAT}; "
        "it was left as it is, so upgrade loopl-actors"
    )
