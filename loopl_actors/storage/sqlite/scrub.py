"""Erasing conversations in short steps, between which other conversations commit.

With `secure_delete`, SQLite zeroes the rows and pages that it frees. But when it moves rows from
page to page, old copies stay in the unused middle of the pages that they left. Its own cure,
VACUUM, stops all writing for as long as it takes to copy the store. `scrub` zeroes those gaps in
place instead, as the file format allows: https://www.sqlite.org/fileformat.html#b_tree_pages
"""

from __future__ import annotations

import contextlib
import os
import sqlite3
import struct
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from loopl_actors.protocol.errors import StoreError
from loopl_actors.protocol.wire import state_files
from loopl_actors.storage.sqlite.format import BUSY_TIMEOUT_S

if TYPE_CHECKING:
    from loopl_actors.storage.sqlite.store import SQLiteStore as Store

# What one step deletes or scrubs, and what a row or a conversation counts for beyond its text.
STEP_BYTES, ROW_BYTES, CONVERSATION_BYTES = 2**18, 500, 2000
# The size of a b-tree page's header, by the page's first byte. Every other kind of page starts
# with a page number, whose first byte is less than these in a store of up to MOST_PAGES.
HEADER_SIZES = {2: 12, 5: 12, 10: 8, 13: 8}
MOST_PAGES = 2**25 - 1


def delete(store: Store, names: Sequence[str]) -> Iterator[None]:
    """Delete conversations, the last first. One that a crash leaves half deleted is still valid."""
    left = list(names)
    while left:
        with store.transaction():
            room = STEP_BYTES
            while left and (room := _delete_part(store, left[-1], room)) > 0:
                room -= CONVERSATION_BYTES
                left.pop()
        store.db.execute("PRAGMA wal_checkpoint(PASSIVE)")  # A long one would hold up a commit.
        yield


def _delete_part(store: Store, name: str, room: int) -> int:
    """Returns the room that is left, which is none unless the conversation is all gone."""
    if room <= 0:
        return 0
    db = store.db
    # Only the conversations that were named are held back, and not their sub-agents'.
    if db.execute("SELECT 1 FROM progress WHERE conversation = ? LIMIT 1", (name,)).fetchall():
        raise StoreError(
            f"{name!r} got a prompt while its family was being erased; "
            "wait for that run's end, then forget it again"
        )
    for file in state_files(str(store.path), name) if store.path else ():
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            file.unlink()
    for table, text in (("messages", "message"), ("runs", "task || ifnull(result, '')")):
        rows = []
        query = f"SELECT rowid, length({text}) FROM {table} WHERE conversation = ?"
        with contextlib.closing(db.execute(query, (name,))) as found:
            while room > 0 and (row := found.fetchone()):
                rows.append(row[:1])
                room -= row[1] + ROW_BYTES
        db.executemany(f"DELETE FROM {table} WHERE rowid = ?", rows)
    if room > 0:
        db.execute("DELETE FROM conversations WHERE id = ?", (name,))
    else:
        db.execute("DELETE FROM heads WHERE conversation = ?", (name,))
        db.execute("UPDATE conversations SET tail = messages WHERE id = ?", (name,))
    return room


def scrub(store: Store) -> Iterator[None]:
    """Leave nothing that was deleted in the store's file or its log."""
    if store.file is None:
        return
    if _pragma(store, "auto_vacuum") or _pragma(store, "page_count") > MOST_PAGES:
        store.db.execute("VACUUM")
    else:
        offset, end = 0, _pragma(store, "page_count") * _pragma(store, "page_size")
        while offset < end:
            writers = _pragma(store, "data_version")
            yield from _checkpoint(store, "PASSIVE")
            # With the log all in the file and writers locked out, nobody else changes the file.
            with store.transaction():
                if _pragma(store, "data_version") == writers:
                    _zero_gaps(store.file.main.descriptor, offset, _pragma(store, "page_size"))
                    offset += STEP_BYTES
            store.db.execute("PRAGMA shrink_memory")  # Cached pages still have their gaps.
            yield
    yield from _checkpoint(store, "TRUNCATE")


def _zero_gaps(descriptor: int, offset: int, page_size: int) -> None:
    """No byte that SQLite reads is changed, so neither a reader nor a torn write can tell."""
    pages = bytearray(found := os.pread(descriptor, STEP_BYTES, offset))
    for page in range(0, len(pages), page_size):
        if header := HEADER_SIZES.get(pages[page]):
            cells, content = struct.unpack_from(">HH", pages, page + 3)
            start, end = page + header + 2 * cells, page + (content or 2**16)
            if start < end <= page + page_size:
                pages[start:end] = bytes(end - start)
    if pages != found:
        os.pwrite(descriptor, pages, offset)
        os.fsync(descriptor)


def _checkpoint(store: Store, mode: str) -> Iterator[None]:
    """Move the whole log into the file, taking steps for as long as a reader is in the way."""
    deadline = time.monotonic() + BUSY_TIMEOUT_S
    while not _try_checkpoint(store.db, mode):
        if time.monotonic() > deadline:
            raise StoreError(
                f"the conversation is deleted, but a reader of {store.path} keeps a copy alive in "
                "the store's log; close that reader and forget the conversation again"
            )
        time.sleep(0.002)
        yield


def _try_checkpoint(db: sqlite3.Connection, mode: str) -> bool:
    db.execute("PRAGMA busy_timeout = 0")
    try:
        busy, frames, moved = db.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
    finally:
        db.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_S * 1000}")
    return not busy and frames == moved


def _pragma(store: Store, name: str) -> int:
    return int(store.db.execute(f"PRAGMA {name}").fetchone()[0])
