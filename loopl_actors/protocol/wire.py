"""What `LocalModel` and its worker process say to each other: one JSON object to a line."""

import hashlib
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from loopl_actors.protocol.stream import Loading, StreamEvent

_Count = Annotated[int, msgspec.Meta(ge=0, lt=2**31)]
_Positive = Annotated[int, msgspec.Meta(ge=1, lt=2**31)]
_Share = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Seconds = Annotated[float, msgspec.Meta(gt=0)]


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """`LocalModel`'s arguments, with the range of each."""

    source: Annotated[str, msgspec.Meta(min_length=1)] | None = None
    context_length: Annotated[int, msgspec.Meta(ge=16, le=2**24)] = 8192
    kv_tokens: Annotated[int, msgspec.Meta(ge=16, le=2**24)] | None = None
    max_tokens: _Positive | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None
    top_p: _Share | None = None
    top_k: _Count | None = None
    min_p: _Share | None = None
    repeat_penalty: Annotated[float, msgspec.Meta(gt=0, le=100)] | None = None
    seed: Annotated[int, msgspec.Meta(ge=0)] | None = None
    stop: tuple[Annotated[str, msgspec.Meta(min_length=1)], ...] = ()
    reasoning: bool | _Count | None = None
    dialect: str | None = None
    template: str | None = None
    projector: Annotated[str, msgspec.Meta(min_length=1)] | bool = True
    max_image_tokens: Annotated[int, msgspec.Meta(ge=16, le=2**16)] | None = None
    threads: Annotated[int, msgspec.Meta(ge=1, le=512)] | None = None
    gpu_layers: Annotated[int, msgspec.Meta(ge=-1, lt=2**31)] | None = None
    state_bytes: Annotated[int, msgspec.Meta(ge=0)] = 4 * 2**30
    silence_timeout: _Seconds = 120.0
    idle_timeout: _Seconds | None = None


class Load(msgspec.Struct, frozen=True, tag=True):
    """The first command of a worker that will serve. Answered by `Ready`."""

    settings: Settings


class Pull(msgspec.Struct, frozen=True, tag=True):
    """The only command of a worker that just fetches weights. Answered by `Pulled`."""

    id: int
    source: str | None


class Inspect(msgspec.Struct, frozen=True, tag=True):
    """The only command of a worker that just describes a model. Answered by `Inspection`."""

    id: int
    settings: Settings
    request: msgspec.Raw


class Generate(msgspec.Struct, frozen=True, tag=True):
    """`request` is a `ModelRequest`, left encoded so that a bad one fails alone."""

    id: int
    request: msgspec.Raw


MAX_PREFIXES = 16
"""How many agents' system prompts and tools a worker keeps ready."""


class Prepare(msgspec.Struct, frozen=True, tag=True):
    """A hint, not answered: prefill this start of a prompt when there is nothing else to do."""

    request: msgspec.Raw


class Cancel(msgspec.Struct, frozen=True, tag=True):
    """Stop a request. There is no answer, and events that were already sent may still arrive."""

    id: int


class Forget(msgspec.Struct, frozen=True, tag=True):
    """Erase a conversation's state. After the answer, `Done`, nothing of it is written again."""

    id: int
    conversation: str
    store: str | None


class Ping(msgspec.Struct, frozen=True, tag=True):
    """Answered by `Done` once the model is loaded."""

    id: int


class Quit(msgspec.Struct, frozen=True, tag=True):
    """Save state, then exit."""


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The model is loaded. `context_length` is at most what it was trained on."""

    path: str
    context_length: int
    vision: bool = False


class Pulled(msgspec.Struct, frozen=True, tag=True):
    id: int
    path: str


class Memory(msgspec.Struct, frozen=True):
    """Bytes, on all devices together, once the cache is full."""

    weights: int
    cache: int
    buffers: int


class Inspection(msgspec.Struct, frozen=True, tag=True, kw_only=True):
    """How a model would run, and the prompt that it would read for a request.

    `reasoning` is `None` for a model whose template and vocabulary have no marks for it.
    """

    id: int
    path: str
    projector: str | None
    dialect: str
    fallback_reason: str | None
    reasoning: bool | int | None
    device: str
    memory: Memory
    context_length: int
    prompt: str
    prompt_tokens: int


class Events(msgspec.Struct, frozen=True, tag=True):
    """More of a reply. `Metadata` is the last event."""

    id: int
    events: list[StreamEvent | Loading]


class Done(msgspec.Struct, frozen=True, tag=True):
    id: int


class Failed(msgspec.Struct, frozen=True, tag=True):
    """Ends one request or, with no `id`, the worker."""

    id: int | None
    kind: Literal["unavailable", "overflow", "no_vision", "crashed"]
    message: str


class Alive(msgspec.Struct, frozen=True, tag=True):
    """A heartbeat, during work that has no progress to report."""


class Stats(msgspec.Struct, frozen=True, tag=True):
    """A worker's totals since it started. `prefilled_tokens` includes those read ahead of need."""

    prefilled_tokens: int = 0
    generated_tokens: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0
    steps: int = 0
    evaluation_s: float = 0.0
    encoded_image_tokens: int = 0


Command = Load | Pull | Inspect | Generate | Prepare | Cancel | Forget | Ping | Quit
Report = Loading | Ready | Pulled | Inspection | Events | Done | Failed | Alive | Stats

decode_command = msgspec.json.Decoder[Command](Command).decode
decode_report = msgspec.json.Decoder[Report](Report).decode


def encode(message: Command | Report) -> bytes:
    return msgspec.json.encode(message) + b"\n"


def state_files(store: str, conversation: str) -> tuple[Path, Path]:
    """The index and the data of a conversation's saved state, in a folder beside its store."""
    name = hashlib.sha256(conversation.encode(errors="surrogatepass")).hexdigest()[:32]
    folder = Path(f"{store}-kv")
    return folder / f"{name}.json", folder / f"{name}.kv"
