"""Overwriting what deleted rows leave in a store file, in steps between which others commit.

With `secure_delete`, SQLite zeroes the rows and pages that it frees. But when it moves rows from
page to page, old copies stay in the unused middle of the pages that they left. Its own cure,
VACUUM, stops all writing for as long as it takes to copy the store. This zeroes those gaps in
place instead, as the file format allows: https://www.sqlite.org/fileformat.html#b_tree_pages
"""

import os
import sqlite3
import struct
import time
from collections.abc import Iterator

from loopl_actors.protocol.errors import StoreError
from loopl_actors.storage.erase import STEP_BYTES
from loopl_actors.storage.sqlite.file import StoreFile
from loopl_actors.storage.sqlite.format import BUSY_TIMEOUT_S, pragma

# The size of a b-tree page's header, by the page's first byte. Every other kind of page starts
# with a page number, whose first byte is less than these in a store of up to MOST_PAGES.
HEADER_SIZES = {2: 12, 5: 12, 10: 8, 13: 8}
MOST_PAGES = 2**25 - 1
MERGE_PAGES = 64


def merge_index(db: sqlite3.Connection, first: bool) -> bool:
    """Take a step in merging the text index, and return whether there was anything to do.

    FTS5 only marks a deleted row's terms, until the parts of its index are merged into one. A
    negative count of pages starts that: https://www.sqlite.org/fts5.html#the_merge_command
    """
    before = db.total_changes
    sql = "INSERT INTO passage_terms (passage_terms, rank) VALUES ('merge', ?)"
    db.execute(sql, (-MERGE_PAGES if first else MERGE_PAGES,))
    return db.total_changes - before > 1


def steps(file: StoreFile) -> Iterator[None]:
    """Leave nothing that was deleted in the store's file or its log."""
    pages, page_size = pragma(file.db, "page_count"), pragma(file.db, "page_size")
    if pragma(file.db, "auto_vacuum") or pages > MOST_PAGES:
        file.db.execute("VACUUM")
    else:
        offset = 0
        while offset < pages * page_size:
            writers = pragma(file.db, "data_version")
            yield from _checkpoint(file, "PASSIVE")
            # With the log all in the file and writers locked out, nobody else changes the file.
            with file.db as db:
                db.execute("BEGIN IMMEDIATE")
                if pragma(db, "data_version") == writers:
                    _zero_gaps(file.main.descriptor, offset, pragma(db, "page_size"))
                    offset += STEP_BYTES
            db.execute("PRAGMA shrink_memory")  # Cached pages still have their gaps.
            yield
    yield from _checkpoint(file, "TRUNCATE")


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


def _checkpoint(file: StoreFile, mode: str) -> Iterator[None]:
    """Move the whole log into the file, taking steps for as long as a reader is in the way."""
    deadline = time.monotonic() + BUSY_TIMEOUT_S
    while True:
        file.db.execute("PRAGMA busy_timeout = 0")
        try:
            busy, frames, moved = file.db.execute(f"PRAGMA wal_checkpoint({mode})").fetchone()
        finally:
            file.db.execute(f"PRAGMA busy_timeout = {BUSY_TIMEOUT_S * 1000}")
        if not busy and frames == moved:
            return
        if time.monotonic() > deadline:
            raise StoreError(
                f"the conversation is deleted, but a reader of {file.path} keeps a copy alive in "
                "the store's log; close that reader and forget the conversation again"
            )
        time.sleep(0.002)
        yield
