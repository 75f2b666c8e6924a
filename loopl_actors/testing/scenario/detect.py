"""Telling scenario files from other YAML, without parsing them."""

import re
from pathlib import Path

# Loose on purpose: a file that is nearly a scenario should fail, and not go unnoticed.
_VERSION_LINE = re.compile(
    rb"""^(?:\xef\xbb\xbf|\xff\xfe|\xfe\xff)?["']?loopl["']? *:[ \t"']*\d""", re.M | re.I
)


def is_scenario(path: Path) -> bool:
    if path.suffix.lower() not in (".yaml", ".yml"):
        return False
    try:
        with path.open("rb") as file:
            head = file.read(1_000_000)
    except OSError:
        return False
    return bool(_VERSION_LINE.search(head.replace(b"\0", b"").replace(b"\r", b"\n")))
