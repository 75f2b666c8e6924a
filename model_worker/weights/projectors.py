"""Finds a model's projector: the `mmproj` file with which it reads images."""

import os
import re
from collections.abc import Collection
from pathlib import Path, PurePath

from model_worker.weights.files import is_gguf

_QUANT = r"(ud-)?(b?fp?(16|32)|i?q\d(_[a-z\d]+)*)"
_NOT_OF_THE_NAME = re.compile(rf"mmproj|model|-\d{{5}}-of-\d{{5}}|(?<![a-z\d]){_QUANT}(?![a-z\d])")
_PREFERRED = (r"(?<!b)fp?16", "bf16", "q8_0", "")


def choose(model: str, names: Collection[str], one_model: bool) -> str | None:
    """The file that is named for the model or, if these are the files of `one_model`, for none.

    Another model's projector may load without an error, and then shows this one noise.
    """
    found = [name for name in names if is_gguf(name) and _is_projector(name)]
    fitting = [n for n in found if _core(n) in _core(model) and (_core(n) or one_model)]

    def rank(name: str) -> tuple[int, int, str]:
        kinds = (n for n, kind in enumerate(_PREFERRED) if re.search(kind, name.lower()))
        return -len(_core(name)), next(kinds), name

    return min(fitting, key=rank, default=None)


def find(model: Path, setting: str | bool) -> Path | None:
    """The projector that a model's `projector` setting stands for."""
    if isinstance(setting, str):
        return Path(setting)
    return beside(model) if setting else None


def beside(model: Path) -> Path | None:
    """Repositories keep a quantisation of several parts in a folder of its name, below the rest."""
    nested = re.fullmatch(_QUANT, model.parent.name.lower())
    for folder in model.parents[: 2 if nested else 1]:
        try:
            names = [n for n in os.listdir(folder) if is_gguf(n) and not n.startswith(".")]
        except OSError:
            continue
        models = {_core(name) for name in (model.name, *names) if not _is_projector(name)}
        if name := choose(model.name, names, len(models) == 1):
            return folder / name
    return None


def _is_projector(name: str) -> bool:
    return "mmproj" in PurePath(name).name.lower()


def _core(name: str) -> str:
    """What is left of a file's name without its quantisation and its punctuation."""
    return re.sub(r"[\W_]", "", _NOT_OF_THE_NAME.sub("", PurePath(name).stem.lower()))
