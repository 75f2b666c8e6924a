"""Downloads from the Hugging Face hub, into the cache that its other clients share."""

import errno
import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

# The client reads these as it is imported. This is the worker's environment, not the host's.
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("HF_HUB_VERBOSITY", "error")

from filelock import FileLock
from huggingface_hub import constants, errors, get_hf_file_metadata, hf_hub_download, hf_hub_url
from huggingface_hub.hf_api import model_info
from huggingface_hub.utils.tqdm import tqdm

from loopl_actors.protocol.errors import ModelUnavailableError
from loopl_actors.protocol.stream import Loading
from model_worker.weights import files, projectors
from model_worker.weights.files import NotOfferedError, Progress
from model_worker.weights.hf_config import read_settings

_TIMEOUT_S = 15
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EACCES, errno.EROFS, errno.ENOTDIR)


def fetch(repository: str, quant: str | None, progress: Progress) -> tuple[Path, list[str]]:
    """A folder, and the names in it that `files.choose` picked, all whole."""
    progress(Loading("download", repository))
    try:
        return _download(repository, quant, progress)
    except ModelUnavailableError:
        raise
    except errors.HFValidationError:
        raise NotOfferedError(f"{repository} is not a valid hub name; check its spelling") from None
    except Exception as error:  # The client's transports raise all kinds, RuntimeError included.
        if isinstance(error, OSError) and error.errno in _DISK_FAULTS:
            raise
        if found := _downloaded_before(repository, quant):
            return found
        raise _explain(repository, error) from error


def _download(repository: str, quant: str | None, progress: Progress) -> tuple[Path, list[str]]:
    info = model_info(repository, timeout=_TIMEOUT_S)
    offered = [file.rfilename for file in info.siblings or ()]
    names = files.choose(offered, repository, quant)
    projector = files.is_gguf(names[0]) and projectors.choose(names[0], offered, one_model=True)
    folder = _cache(repository) / "snapshots" / str(info.sha)
    sizes = {name: _size(repository, name, info.sha) for name in [*names, projector] if name}
    wanted = [name for name in sizes if not _whole(folder / name, sizes[name])]
    total = sum(sizes[name] or 0 for name in wanted)
    _sweep(repository)
    files.require_space(_cache(repository), total, f"downloading {repository}", "HF_HOME")
    done = 0

    def report(count: int) -> None:
        fraction = min((done + count) / total, 1.0) if total else None
        progress(Loading("download", repository, fraction))

    for name in wanted:
        if name.endswith(".safetensors"):
            read_settings(folder, repository)  # Refuse an unsupported model before its gigabytes.
        hf_hub_download(
            repository,
            name,
            revision=info.sha,
            force_download=(folder / name).exists(),
            tqdm_class=_progress_bar(report, sizes[name] or 0),
        )
        done += sizes[name] or 0
        report(0)
    return folder, names


def _size(repository: str, name: str, revision: str | None) -> int | None:
    url = hf_hub_url(repository, name, revision=revision)
    return get_hf_file_metadata(url, timeout=_TIMEOUT_S).size


def _whole(path: Path, size: int | None) -> bool:
    return path.exists() and size in (None, path.stat().st_size)


def _progress_bar(report: Callable[[int], None], size: int) -> type[tqdm]:
    """A progress bar for the client, which tells `report` how many of a file's bytes have come.

    Xet writes only whole blocks of up to 64 MB, in order, so the bytes written stand still for long
    stretches. The bytes received are compressed, so they fall short. The larger count is used.
    """

    class ProgressBar(tqdm):
        written = received = 0

        def __init__(self, **options: Any) -> None:
            super().__init__(**options | {"disable": True})  # type: ignore[no-untyped-call]

        def update(self, n: int = 1) -> None:
            self.written += n
            report(min(max(self.written, self.received), size))

        def update_transfer(self, n: int = 1) -> None:
            self.received += n
            self.update(0)

        def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None:
            """The client calls this beside `update_transfer`, and stops reporting if that fails."""

    return ProgressBar


def _cache(repository: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repository.replace('/', '--')}"


def _sweep(repository: str) -> None:
    """Remove the pieces of killed downloads, which the client neither resumes nor deletes."""
    cache = _cache(repository)
    for piece in cache.glob("blobs/*.incomplete"):
        lock = cache.parent / ".locks" / cache.name / f"{piece.name.partition('.')[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            piece.unlink()


def _downloaded_before(repository: str, quant: str | None) -> tuple[Path, list[str]] | None:
    """A whole model in the cache. Some other quantisation that lies there is no stand-in."""
    snapshots = _cache(repository).glob("snapshots/*")
    for folder in sorted(snapshots, key=os.path.getmtime, reverse=True):
        present = [path.relative_to(folder).as_posix() for path in folder.rglob("*")]
        with suppress(ModelUnavailableError):
            names = files.choose(present, repository, quant or files.DEFAULT_QUANT)
            if all((folder / part).exists() for n in names for part in files.part_names(n)):
                return folder, names
    return None


def _explain(repository: str, error: Exception) -> ModelUnavailableError:
    if isinstance(error, errors.GatedRepoError):
        return NotOfferedError(
            f"{repository} is gated; accept its terms at {constants.ENDPOINT}/{repository} "
            "and set HF_TOKEN"
        )
    if isinstance(error, errors.OfflineModeIsEnabled):
        return ModelUnavailableError(
            f"{repository} is not downloaded and HF_HUB_OFFLINE is set; unset it or give a file"
        )
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    if status in (401, 403, 404, 410):
        return NotOfferedError(
            f"{repository} is not a local path, and the hub does not offer it (HTTP {status}); "
            "check the name, or set HF_TOKEN if it is private"
        )
    return ModelUnavailableError(
        f"cannot download {repository} ({files.brief(error)}); "
        "check the network and try again, or give a local .gguf file"
    )
