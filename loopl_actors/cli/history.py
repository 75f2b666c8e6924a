"""`loopl history`."""

import math
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path

import msgspec

from loopl_actors.cli import formatting
from loopl_actors.cli.terminal import write
from loopl_actors.protocol.answers import ConversationInfo
from loopl_actors.protocol.content import Message
from loopl_actors.protocol.errors import LooplError
from loopl_actors.storage.sqlite.reader import Reader

PAGE = 500


def list_conversations(store: Path, last: int | None, json: bool) -> None:
    found = _conversations(store)[-last if last else 0 :]
    if json:
        _print(map(_json, found))
    else:
        _print([f"{'UPDATED':16}  MESSAGES  UNFINISHED  CONVERSATION", *map(_row, found)])


def show_conversation(store: Path, name: str, last: int | None, json: bool) -> None:
    count = next((c.messages for c in _conversations(store) if c.conversation == name), None)
    if count is None:
        raise LooplError(f"{store} has no conversation {name!r}; leave the name out to list them")
    for page in _pages(store, name, max(count - last, 0) if last else 0, count):
        _print(map(_json, page) if json else (t for m in page for t in formatting.transcript(m)))


def _conversations(store: Path) -> tuple[ConversationInfo, ...]:
    with Reader.open(store) as reader:
        return reader.conversations(math.inf)


def _pages(store: Path, name: str, start: int, end: int) -> Iterator[tuple[Message, ...]]:
    """The store is closed between pages, so that a pager left open holds up no writer."""
    for first in range(start, end, PAGE):
        with Reader.open(store) as reader:
            page = reader.history(name, first, min(first + PAGE, end))
        yield page


def _row(info: ConversationInfo) -> str:
    updated = time.strftime("%Y-%m-%d %H:%M", time.localtime(info.updated))
    return f"{updated}  {info.messages:8}  {info.unfinished_runs:10}  {info.conversation}"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _print(rows: Iterable[str]) -> None:
    write(sys.stdout, "".join(f"{row}\n" for row in rows))
