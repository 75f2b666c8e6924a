"""Which files of a folder or repository make up a model, and whether they are fit to use."""

import re
import shutil
from collections.abc import Callable, Collection
from fnmatch import fnmatch
from pathlib import Path

from loopl_actors.protocol.errors import ModelUnavailableError
from loopl_actors.protocol.stream import Loading

Progress = Callable[[Loading], None]

DEFAULT_QUANT = "Q4_K_M"
# What an import can make without calibration data, with rough bits per weight.
IMPORT_BITS = {
    "Q2_K": 3.2, "Q3_K_S": 3.7, "Q3_K_M": 4.0, "Q3_K_L": 4.4, "IQ4_XS": 4.4, "IQ4_NL": 4.6,
    "Q4_0": 4.6, "Q4_K_S": 4.7, "Q4_K_M": 4.9, "Q4_1": 5.1, "Q5_0": 5.6, "Q5_K_S": 5.6,
    "Q5_K_M": 5.7, "Q5_1": 6.0, "Q6_K": 6.6, "Q8_0": 8.5, "F16": 16.0, "BF16": 16.0,
}  # fmt: skip

_PREFERRED = (DEFAULT_QUANT, "Q4_K_S", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0")
_REQUIRED = ("config.json", "tokenizer.json")
_OPTIONAL = ("tokenizer_config.json", "generation_config.json", "chat_template.jinja")
_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})(\.\w+)", re.IGNORECASE)
_NOT_A_MODEL = re.compile(r"(^|/)(\.|imatrix[^/]*$)|mmproj|imatrix\.gguf$", re.IGNORECASE)


class NotOfferedError(ModelUnavailableError):
    """The model is not there to be had, so trying again will not help."""


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def choose(names: Collection[str], where: str, quant: str | None) -> list[str]:
    """The parts of one GGUF, in order, or else the files that an import reads."""
    models = sorted(
        {part_names(name)[0] for name in names if is_gguf(name) and not _NOT_A_MODEL.search(name)}
    )
    if model := _pick(models, quant):
        return part_names(model)
    if shards := sorted(name for name in names if fnmatch(name, "model*.safetensors")):
        return [*_settings(names, where, quant), *shards]
    if models:
        raise NotOfferedError(
            f"{where} has no {quant or DEFAULT_QUANT} file; "
            f"add :QUANT to name one of {', '.join(models)}"
        )
    raise NotOfferedError(
        f"{where} has no .gguf or model*.safetensors file; use a GGUF of this model"
    )


def _pick(models: list[str], quant: str | None) -> str | None:
    for wanted in (quant,) if quant else _PREFERRED:
        label = re.compile(rf"(^|[-._/]){re.escape(wanted)}[-./]", re.IGNORECASE)
        if found := [model for model in models if label.search(model)]:
            return min(found, key=len)
    return models[0] if len(models) == 1 and not quant else None


def _settings(names: Collection[str], where: str, quant: str | None) -> list[str]:
    if quant and quant not in IMPORT_BITS:
        raise ModelUnavailableError(
            f"cannot import {where} as {quant}; choose one of {', '.join(IMPORT_BITS)}"
        )
    if missing := [name for name in _REQUIRED if name not in names]:
        raise NotOfferedError(
            f"{where} has no {' or '.join(missing)}; add that, or use a GGUF of this model"
        )
    return [name for name in (*_REQUIRED, *_OPTIONAL) if name in names]


def part_names(name: str) -> list[str]:
    """Every file of the numbered set that `name` belongs to, or else `name` alone."""
    if not (match := _PART.fullmatch(name)) or not int(match[2]):
        return [name]
    stem, count, suffix = match.groups()
    return [f"{stem}-{part:05}-of-{count}{suffix}" for part in range(1, int(count) + 1)]


def gguf_parts(path: Path) -> list[Path]:
    """Every part of the GGUF that `path` belongs to. Deeper damage shows when it is loaded."""
    parts = [path.with_name(name) for name in part_names(path.name)]
    for part in parts:
        if not part.is_file():
            raise ModelUnavailableError(f"{part} is missing; download every part of the model")
        with part.open("rb") as file:
            if file.read(4) != b"GGUF":
                raise ModelUnavailableError(
                    f"{part} is not a GGUF file; download it again, or for safetensors weights "
                    "give their folder"
                )
    return parts


def stamp(folder: Path, names: list[str]) -> str:
    """Text that changes when one of the files does."""
    stats = {name: (folder / name).stat() for name in names}
    return repr([(name, stat.st_size, stat.st_mtime_ns) for name, stat in stats.items()])


def require_space(folder: Path, size: float, purpose: str, variable: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise ModelUnavailableError(
            f"{purpose} needs {size / 1e9:.1f} GB but {folder} has {free / 1e9:.1f} GB free; "
            f"make room, or set {variable} to a folder on another disk"
        )


def brief(error: BaseException) -> str:
    """Another library's error, cut to fit inside one of our lines."""
    return str(error).strip().partition("\n")[0][:200] or type(error).__name__
