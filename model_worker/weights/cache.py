"""The cache of models: imported files, and notes of which file each name led to."""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from loopl_actors.protocol.paths import cache_dir
from loopl_actors.protocol.stream import Loading
from model_worker.weights.files import Progress


class Note(msgspec.Struct, frozen=True):
    """The sizes of a GGUF's parts by path, and the stamp of the files that it was made from."""

    sizes: dict[str, int]
    stamp: str


def _root() -> Path:
    return cache_dir() / "models"


def _place(key: str) -> Path:
    return _root() / hashlib.sha256(os.fsencode(key)).hexdigest()[:16]


def recall(key: str, stamp: str = "") -> Path | None:
    """The file that `key` led to, unless it is gone, cut short or out of date."""
    try:
        note = msgspec.json.decode(_place(key).with_suffix(".json").read_bytes(), type=Note)
        intact = all(os.path.getsize(path) == size for path, size in note.sizes.items())
    except (OSError, msgspec.DecodeError):
        return None
    return Path(next(iter(note.sizes))) if intact and note.stamp == stamp else None


def remember(key: str, parts: list[Path], stamp: str = "") -> None:
    note = Note({str(part): part.stat().st_size for part in parts}, stamp)
    _write(_place(key).with_suffix(".json"), msgspec.json.encode(note))


def keep(made: Path, key: str, stamp: str) -> Path:
    """Move a finished import into place, over an older one of the same folder."""
    with made.open("r+b") as file:
        os.fsync(file.fileno())
    _place(key).mkdir(exist_ok=True)
    path = made.replace(_place(key) / made.name)
    remember(key, [path], stamp)
    return path


def kept_default() -> str:
    """The name of the model that the default has settled on, or nothing."""
    with suppress(FileNotFoundError):
        return (_root() / "default").read_text("utf-8-sig", "replace").strip()
    return ""


def keep_default(source: str) -> None:
    _write(_root() / "default", f"{source}\n".encode())


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = path.with_suffix(f".{os.urandom(4).hex()}")
    try:
        temporary.write_bytes(content)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def scratch_folder(label: str, progress: Progress) -> Iterator[Path]:
    """An empty scratch folder, once no other import is using it."""
    from filelock import FileLock, Timeout

    lock, scratch = FileLock(_root() / "partial.lock"), _root() / "partial"
    _root().mkdir(parents=True, exist_ok=True)
    while not lock.is_locked:
        progress(Loading("import", label))
        with suppress(Timeout):
            lock.acquire(timeout=1)
    try:
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir()
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
        lock.release()


def sweep() -> None:
    """Remove what a killed import left behind."""
    if (scratch := _root() / "partial").exists():
        from filelock import FileLock

        with suppress(OSError), FileLock(_root() / "partial.lock", timeout=0):
            shutil.rmtree(scratch)
