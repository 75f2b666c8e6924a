"""`loopl history`."""

import sys
import time
from collections.abc import Iterable

import msgspec

from loopl_actors.cli import formatting
from loopl_actors.cli.terminal import write
from loopl_actors.protocol.answers import ConversationInfo
from loopl_actors.protocol.content import StoredMessage
from loopl_actors.protocol.errors import LooplError
from loopl_actors.protocol.queries import FindConversations, ReadStoredMessages
from loopl_actors.storage import locate, read_store

PAGE = 500


def list_conversations(store: str, last: int | None, json: bool) -> None:
    found = read_store(store, FindConversations())[-last if last else 0 :]
    if json:
        _print(map(_json, found))
    else:
        _print([f"{'UPDATED':16}  MESSAGES  UNFINISHED  CONVERSATION", *map(_row, found)])


def show_conversation(store: str, name: str, last: int | None, json: bool) -> None:
    found = read_store(store, FindConversations())
    count = next((c.messages for c in found if c.conversation == name), None)
    if count is None:
        missing = f"{locate(store)} has no conversation {name!r}"
        raise LooplError(f"{missing}; leave the name out to list them")
    # The store is closed between pages, so that a pager left open holds up no writer.
    for first in range(max(count - last, 0) if last else 0, count, PAGE):
        page = read_store(store, ReadStoredMessages(name, first, min(first + PAGE, count)))
        _print(map(_json, page) if json else (line for each in page for line in _lines(each)))


def _lines(message: StoredMessage) -> Iterable[str]:
    when = "" if message.time is None else time.strftime("%F %T  ", time.localtime(message.time))
    return (when + text for text in formatting.transcript(message))


def _row(info: ConversationInfo) -> str:
    updated = formatting.local_time(info.updated)
    return f"{updated}  {info.messages:8}  {info.unfinished_runs:10}  {info.conversation}"


def _json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def _print(rows: Iterable[str]) -> None:
    write(sys.stdout, "".join(f"{row}\n" for row in rows))
