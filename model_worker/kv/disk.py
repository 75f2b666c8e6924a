"""Key-value snapshots on disk, so that a new worker starts without a prefill.

A conversation's lies beside its store. That of an agent's system prompt and tools is in the cache.
"""

import fcntl
import hashlib
import os
import shutil
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from loopl_actors.protocol.model import ModelRequest
from loopl_actors.protocol.paths import cache_dir
from loopl_actors.protocol.wire import state_files
from model_worker.kv.prefix_cache import MIN_SNAPSHOT_TOKENS, Owner, common_prefix_length
from model_worker.llama import Context

_DISK_RESERVE = 2**30  # The store must never find its disk filled by a cache.


class _Index(msgspec.Struct, frozen=True):
    model: str
    tokens: list[int]
    checksum: int


class DiskSnapshots:
    """One state for each conversation that has a store, and `limit` bytes for each store.

    `model` names all that a state depends on. Any fault here only means that nothing is saved
    or restored.
    """

    def __init__(self, context: Context, model: str, limit: int) -> None:
        self._context, self._model, self._limit = context, model, limit

    def prefix_owner(self, request: ModelRequest) -> Owner:
        """The name under which a system prompt and its tools are saved, like a conversation."""
        key = msgspec.json.encode((self._model, request.system_prompt, request.tools))
        return hashlib.sha256(key).hexdigest(), str(cache_dir() / "prefixes")

    def tokens(self, owner: Owner) -> list[int]:
        """What the owner's saved state claims to hold."""
        index = self._index(owner)
        return index.tokens if index else []

    def save(self, owner: Owner, seq_id: int, tokens: list[int], used_ns: int) -> None:
        """A state never displaces one that was used later than `used_ns`."""
        files = self._files(owner)
        unsaved = len(tokens) - common_prefix_length(self.tokens(owner), tokens)
        if not files or unsaved < MIN_SNAPSHOT_TOKENS:
            return
        index, data = files
        with suppress(OSError):
            if data.parent.parent == cache_dir():
                cache_dir().mkdir(parents=True, exist_ok=True)
            data.parent.mkdir(mode=0o700, exist_ok=True)
            with _locked(data.parent, fcntl.LOCK_EX):
                if self._make_room(data, self._context.state_size(seq_id), used_ns):
                    self._write(index, data, seq_id, tokens, used_ns)

    def _write(self, index: Path, data: Path, seq_id: int, tokens: list[int], used_ns: int) -> None:
        _erase(data)
        try:
            data.touch(mode=0o600, exist_ok=False)
            if not self._context.save(seq_id, data):
                raise OSError("llama.cpp could not write the state")
            os.utime(data, ns=(used_ns, used_ns))
            index.touch(mode=0o600, exist_ok=False)
            record = _Index(self._model, tokens, _checksum(tokens, data))
            index.write_bytes(msgspec.json.encode(record))
        except OSError:
            _erase(data)

    def restore(self, owner: Owner, seq_id: int) -> list[int]:
        """Fill an empty sequence and return its tokens, or leave it empty."""
        files, index = self._files(owner), self._index(owner)
        if not files or not index:
            return []
        data = files[1]
        with suppress(OSError), _locked(data.parent, fcntl.LOCK_SH):
            with suppress(OSError):  # The folder may be read-only.
                os.utime(data)
            with suppress(OSError):
                intact = _checksum(index.tokens, data) == index.checksum
                if intact and self._context.restore(seq_id, data):
                    return index.tokens
            self._context.cut(seq_id, 0)
            _erase(data)
        return []

    def _files(self, owner: Owner) -> tuple[Path, Path] | None:
        conversation, store = owner
        return state_files(store, conversation) if store and self._limit else None

    def _index(self, owner: Owner) -> _Index | None:
        if files := self._files(owner):
            with suppress(OSError, ValueError):
                index = msgspec.json.decode(files[0].read_bytes(), type=_Index)
                return index if index.model == self._model else None
        return None

    def _make_room(self, data: Path, size: int, used_ns: int) -> bool:
        """Erase the least recently used states until one of `size` bytes fits."""
        stats = {path: path.stat() for path in data.parent.glob("*.kv")}
        used = sum(stat.st_size for stat in stats.values())
        limit = min(self._limit, used + shutil.disk_usage(data.parent).free - _DISK_RESERVE)
        older = [path for path in stats if path == data or stats[path].st_mtime_ns < used_ns]
        if used - sum(stats[path].st_size for path in older) + size > limit:
            return False
        for path in sorted(older, key=lambda path: (path != data, stats[path].st_mtime_ns)):
            if used + size > limit:
                _erase(path)
                used -= stats[path].st_size
        return True


@contextmanager
def _locked(folder: Path, mode: int) -> Iterator[None]:
    """Workers share the cache. One that finds another at work there gets `OSError` at once."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, mode | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


def _erase(data: Path) -> None:
    for path in (data.with_suffix(".json"), data):
        with suppress(OSError):
            path.unlink()


def _checksum(tokens: list[int], data: Path) -> int:
    checksum = zlib.crc32(msgspec.json.encode(tokens))
    with data.open("rb", buffering=0) as file:
        while chunk := file.read(2**18):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
