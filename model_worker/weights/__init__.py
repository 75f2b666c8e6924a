"""From the name of a model to a GGUF file on this machine.

Every cold start passes through here, so the hub's client, numpy and llama.cpp are imported only
when something must be downloaded or converted.
"""

import os
import re
from pathlib import Path

from loopl_actors.protocol.errors import ModelUnavailableError
from model_worker.weights import cache, files
from model_worker.weights.files import NotOfferedError, Progress

__all__ = ["DEFAULTS", "resolve"]

DEFAULTS = ("unsloth/Qwen3-4B-Instruct-2507-GGUF:Q4_K_M", "HuggingFaceTB/SmolLM3-3B")

_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WITH_QUANT = re.compile(r"(.+):([\w-]+)", re.ASCII)


def resolve(source: str | None, progress: Progress) -> Path:
    """The GGUF for a file, a folder, `org/repo`, either of those with `:QUANT`, or the default.

    Blocks while it downloads or imports, and meanwhile calls `progress`, from any thread. Safe
    beside other processes. Raises `ModelUnavailableError`.
    """
    try:
        cache.sweep()
        return _default(progress) if source is None else _named(source, progress)
    except OSError as error:
        raise ModelUnavailableError(
            f"cannot get {source or 'the default model'} ({files.brief(error)}); check the free "
            "space and permissions there, or set LOOPL_CACHE and HF_HOME to another folder"
        ) from error


def _default(progress: Progress) -> Path:
    """The first default that can be had. A later one is kept only if the hub refused the rest."""
    if kept := cache.kept_default():
        return _named(kept, progress)
    failures: list[ModelUnavailableError] = []
    for source in DEFAULTS:
        try:
            path = _named(source, progress)
        except ModelUnavailableError as error:
            failures.append(error)
            continue
        if all(isinstance(failure, NotOfferedError) for failure in failures):
            cache.keep_default(source)
        return path
    raise min(failures, key=lambda failure: isinstance(failure, NotOfferedError))


def _named(source: str, progress: Progress) -> Path:
    name, quant = source, None
    if not os.path.exists(os.path.expanduser(source)):
        name = source.strip()
        if match := _WITH_QUANT.fullmatch(name):
            name, quant = match[1], match[2].upper()
    path = Path(os.path.abspath(os.path.expanduser(name)))
    if name and path.is_dir():
        names = files.choose(os.listdir(path), str(path), quant)
        return _from_files(path, names, path.name, quant, progress)
    if path.is_file() and quant is None:
        return files.gguf_parts(path)[0]
    if path.is_file():
        raise ModelUnavailableError(f"a file keeps its own quantisation; leave out :{quant}")
    if _REPOSITORY.fullmatch(name) and not name.lower().endswith(".gguf"):
        return _from_hub(name, quant, progress)
    raise ModelUnavailableError(
        f"there is no model at {source!r}; "
        "give a .gguf file, a weights folder, org/repo or org/repo:QUANT"
    )


def _from_hub(repository: str, quant: str | None, progress: Progress) -> Path:
    key = f"{repository}:{quant or ''}".lower()
    if path := cache.recall(key):
        return path
    from model_worker.weights import hub

    folder, names = hub.fetch(repository, quant, progress)
    path = _from_files(folder, names, repository, quant, progress)
    cache.remember(key, files.gguf_parts(path))
    return path


def _from_files(
    folder: Path, names: list[str], label: str, quant: str | None, progress: Progress
) -> Path:
    if files.is_gguf(names[0]):
        return files.gguf_parts(folder / names[0])[0]
    kind = quant or files.DEFAULT_QUANT
    key = f"{folder.resolve()}:{kind}"
    stamp = files.stamp(folder, names)
    if path := cache.recall(key, stamp):
        return path
    from model_worker.weights.importer import import_weights

    with cache.scratch_folder(label, progress) as scratch:
        if path := cache.recall(key, stamp):  # Another process did it while we waited.
            return path
        made = import_weights(folder, names, kind, scratch, label, progress)
        return cache.keep(made, key, stamp)
