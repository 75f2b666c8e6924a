"""llama.cpp behind plain Python values. Only `mtmd` and `repacking` also touch ctypes."""

from __future__ import annotations

import ctypes
import os
import re
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import llama_cpp
import numpy as np

from loopl_actors.protocol.errors import ModelCrashedError, ModelUnavailableError
from model_worker.prompt.split_long_runs import split_long_runs
from model_worker.repacking import ggml
from model_worker.weights.files import gguf_parts

if TYPE_CHECKING:
    import llguidance
    from numpy.typing import NDArray

lib: Any = llama_cpp.llama_cpp

_LOG_ERROR = 4
_CPU, _GPU, _INTEGRATED_GPU = range(3)  # ggml_backend_dev_type
_BF16 = 30  # ggml_type
_EVERY_SEQUENCE = -1
_BYTES = ctypes.POINTER(ctypes.c_uint8)
_FLOATS = ctypes.POINTER(ctypes.c_float)
_NO_DEVICES = (ctypes.c_void_p * 1)()
_RECURRENT_SIZE = re.compile(r"llama_memory_recurrent: size = ([\d.]+) MiB")
_MARKER = lib.LLAMA_TOKEN_ATTR_CONTROL | lib.LLAMA_TOKEN_ATTR_USER_DEFINED
_errors: deque[str] = deque(maxlen=8)
_transcripts: list[list[str]] = []


def _on_log(level: int, text: bytes, _: object) -> None:
    line = " ".join(text.decode(errors="replace").split())
    if level == _LOG_ERROR:
        _errors.append(line)
    for transcript in _transcripts:
        transcript.append(line)


log_callback = lib.llama_log_callback(_on_log)
lib.llama_log_set(log_callback, None)
lib.llama_backend_init()


@contextmanager
def logged() -> Iterator[list[str]]:
    """The lines that llama.cpp logs meanwhile."""
    _transcripts.append([])
    try:
        yield _transcripts[-1]
    finally:
        _transcripts.pop()


def _ggml(name: str, result: Any, *parameters: Any) -> Any:
    return ggml(f"backend_dev_{name}", result, *parameters)


def _devices(kind: int) -> list[str]:
    """Each as llama.cpp's name for it, then its maker's, as in "CUDA0 (NVIDIA L4)"."""
    handles = map(
        _ggml("get", ctypes.c_void_p, ctypes.c_size_t), range(_ggml("count", ctypes.c_size_t)())
    )
    found = []
    for handle in handles:
        if _ggml("type", ctypes.c_int, ctypes.c_void_p)(handle) == kind:
            name, product = (
                _ggml(field, ctypes.c_char_p, ctypes.c_void_p)(handle).decode(errors="replace")
                for field in ("name", "description")
            )
            found.append(name if product == name else f"{name} ({product})")
    return found


def cpu() -> str:
    return _devices(_CPU)[0]


def cpu_has(feature: str) -> bool:
    """Whether llama.cpp was built to use a feature, named as it does: "AVX512_BF16"."""
    return f" {feature} = 1 " in build()


def gpus() -> list[str]:
    """Those that llama.cpp spreads a model over. It passes over integrated ones if it can."""
    return _devices(_GPU) or _devices(_INTEGRATED_GPU)


def _cause() -> str:
    """The first error that llama.cpp logged since `_errors` was cleared; others follow it."""
    return _errors[0] if _errors else "llama.cpp gave no reason"


@contextmanager
def failure() -> Iterator[Callable[[], str]]:
    """Gives a function that says why a call to llama.cpp in this block has failed."""
    _errors.clear()
    yield _cause


def _load(path: Path, params: Any) -> int:
    _errors.clear()
    model: int | None = lib.llama_model_load_from_file(os.fsencode(path), params)
    if not model:
        raise ModelUnavailableError(
            f"cannot load {path} ({_cause()}); download it again or choose another GGUF"
        )
    return model


def _text(read: Callable[..., int], *args: object) -> str:
    size = read(*args, None, 0) + 1
    buffer = ctypes.create_string_buffer(size)
    read(*args, buffer, size)
    return buffer.value.decode(errors="replace")


class Vocabulary:
    """A model's tokens and metadata. It owns the model, and frees it when collected."""

    def __init__(self, model: int) -> None:
        weakref.finalize(self, lib.llama_model_free, model).atexit = False
        self._vocab = vocab = lib.llama_model_get_vocab(model)
        self._pieces: dict[int, bytes] = {}
        self.size: int = lib.llama_vocab_n_tokens(vocab)
        bos, eos = lib.llama_vocab_bos(vocab), lib.llama_vocab_eos(vocab)
        self.bos: int | None = bos if bos >= 0 else None
        self.eos: int | None = eos if eos >= 0 else None
        self.add_bos: bool = lib.llama_vocab_get_add_bos(vocab)
        self.metadata: Mapping[str, str] = {
            _text(lib.llama_model_meta_key_by_index, model, index): _text(
                lib.llama_model_meta_val_str_by_index, model, index
            )
            for index in range(lib.llama_model_meta_count(model))
        }

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Vocabulary:
        """Read a GGUF without its weights. Raises `ModelUnavailableError`."""
        params = lib.llama_model_default_params()
        params.vocab_only = True
        return cls(_load(Path(path), params))

    @cached_property
    def eog(self) -> frozenset[int]:
        """The tokens that end a generation."""
        return frozenset(t for t in range(self.size) if lib.llama_vocab_is_eog(self._vocab, t))

    @cached_property
    def markers(self) -> Mapping[str, int]:
        """The id of each control and user-defined token, by its spelling."""
        return {
            self.detokenize([token]): token
            for token in range(self.size)
            if lib.llama_vocab_get_attr(self._vocab, token) & _MARKER
        }

    @cached_property
    def controls(self) -> frozenset[int]:
        """The markers that structure a conversation, and are never part of anyone's text."""
        return frozenset(
            t for t in self.markers.values() if lib.llama_vocab_is_control(self._vocab, t)
        )

    def tokenize(self, text: str, special: bool) -> list[int]:
        """Never adds BOS. User-defined tokens match even without `special`."""
        # SentencePiece has no pattern to overflow, and would add a space at each cut.
        whole = self.metadata.get("tokenizer.ggml.model") == "llama"
        parts = [text] if whole else split_long_runs(text)
        return [token for part in parts for token in self._tokenize(part, special)]

    def _tokenize(self, text: str, special: bool) -> list[int]:
        data = text.encode(errors="replace")
        room = len(data) + 1
        while True:
            tokens = (lib.llama_token * room)()
            count = lib.llama_tokenize(self._vocab, data, len(data), tokens, room, False, special)
            if count >= 0:
                return list(tokens[:count])
            room = -count

    def piece(self, token: int) -> bytes:
        """A token's bytes, which may be part of a character. Markers give their spelling."""
        if token not in self._pieces:
            size = -lib.llama_token_to_piece(self._vocab, token, None, 0, 0, True)
            buffer = ctypes.create_string_buffer(size)
            lib.llama_token_to_piece(self._vocab, token, buffer, size, 0, True)
            self._pieces[token] = buffer.raw
        return self._pieces[token]

    def detokenize(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.piece, tokens)).decode(errors="replace")

    @cached_property
    def guidance(self) -> llguidance.LLTokenizer:
        """The vocabulary as llguidance needs it."""
        from llguidance.llamacpp import lltokenizer_from_vocab

        ends = sorted(self.eog, key=lambda token: (token != self.eos, token))
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return lltokenizer_from_vocab(self._vocab, eos_token=ends)


class Weights:
    """A loaded model, freed when it is collected or at exit: Metal aborts if it never is.

    With `simulated`, only the shapes of the tensors are read. The model and its contexts then take
    no memory and can be measured, but they cannot decode. With `plain`, the file is mapped and
    nothing is repacked.
    """

    def __init__(
        self,
        path: Path,
        gpu_layers: int | None,
        progress: Callable[[float], None] = lambda fraction: None,
        simulated: bool = False,
        plain: bool = False,
    ) -> None:
        def report(fraction: float, _: object) -> bool:
            progress(fraction)
            return True

        self.plain = plain
        self.on_gpu: bool = gpu_layers != 0 and bool(gpus())
        params = lib.llama_model_default_params()
        params.n_gpu_layers = -1 if gpu_layers is None else gpu_layers
        params.progress_callback = lib.llama_progress_callback(report)
        params.no_alloc = simulated
        if not self.on_gpu:
            # Given no list, llama.cpp would take memory on each GPU even for no layers.
            params.devices = ctypes.addressof(_NO_DEVICES)
        params.use_extra_bufts = not plain
        if simulated or not (self.on_gpu or plain):
            # The CPU backend repacks most tensors, so a mapped file would be resident twice.
            params.load_mode = lib.LLAMA_LOAD_MODE_NONE
        # Taken first, so that a file which changes during the load does not pass for what was read.
        self.files = {part: part.stat() for part in gguf_parts(path)}
        self._mapped = params.load_mode != lib.LLAMA_LOAD_MODE_NONE
        self.handle = model = _load(path, params)
        weakref.finalize(self, lib.llama_model_free, model)
        if lib.llama_model_has_encoder(model) or lib.llama_model_is_diffusion(model):
            raise ModelUnavailableError(f"{path} is not a chat model; choose an instruct GGUF")
        self.size: int = lib.llama_model_size(model)
        self.trained_context: int = lib.llama_model_n_ctx_train(model)
        hybrid = lib.llama_model_is_hybrid(model)
        self.recurrent: bool = hybrid or lib.llama_model_is_recurrent(model)
        self.window: int = lib.llama_model_n_swa(model)
        self.vocabulary_size: int = lib.llama_vocab_n_tokens(lib.llama_model_get_vocab(model))

    def check_files(self) -> None:
        """Raise `ModelCrashedError` if a mapped file has been written to, as `cp` over it does.

        One that was deleted, or replaced by a rename, stays as it was for this process.
        """
        for part, then in self.files.items() if self._mapped else ():
            with suppress(OSError):
                now = part.stat()
                if os.path.samestat(now, then) and now.st_mtime_ns != then.st_mtime_ns:
                    raise ModelCrashedError(f"{part} was overwritten, so it has to be loaded again")

    def recurrent_state_bytes(self) -> float:
        """The size of one sequence's recurrent state, which llama.cpp tells only its log."""
        with logged() as lines:
            Context(self, cells=2, sequences=1, width=2, threads=1)
        return sum(map(float, _RECURRENT_SIZE.findall("\n".join(lines)))) * 2**20

    def visit_graph(self, visit: Callable[[int], None]) -> None:
        """Call `visit` with the address of each node in the graph for a token. None is computed."""

        def on_node(node: int, *_: object) -> bool:
            visit(node)
            return False

        params = lib.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = params.n_threads = 1
        params.cb_eval = lib.ggml_backend_sched_eval_callback(on_node)
        params.abort_callback = lib.ggml_abort_callback(lambda _: True)
        if context := lib.llama_init_from_model(self.handle, params):
            batch = lib.llama_batch_ext_init(context)
            row = lib.llama_batch_ext_add_token(batch, 0, 0)
            lib.llama_batch_ext_set_pos(batch, row, lib.llama_pos(0))
            lib.llama_batch_ext_set_output_logits(batch, row, True)
            lib.llama_process(context, lib.LLAMA_PROCESS_TYPE_DECODE, batch)
            _free(context, batch, self)


class Context:
    """One pool of cells, shared by numbered sequences. Use it from one thread.

    `dense` turns flash attention off; otherwise llama.cpp decides. Cells are F16, or `bf16`.
    A recurrent model can take back the last `rollback` tokens of a run that has just one more.
    That attribute is 0 if its architecture cannot.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        cells: int,
        sequences: int,
        width: int,
        threads: int,
        dense: bool = False,
        bf16: bool = False,
        rollback: int = 0,
    ) -> None:
        self._weights = weights
        self._params = params = lib.llama_context_default_params()
        params.n_seq_max = sequences
        params.n_batch = params.n_ubatch = max(width, sequences)
        params.n_outputs_max_per_seq = 0
        params.n_threads = params.n_threads_batch = threads
        # Together these make a token cost at most one cell in every layer's cache.
        params.kv_unified = params.swa_full = True
        params.offload_kqv = params.op_offload = weights.on_gpu
        if dense:
            params.flash_attn_type = lib.LLAMA_FLASH_ATTN_TYPE_DISABLED
        if bf16:
            params.type_k = params.type_v = _BF16
        params.n_rs_seq = rollback
        self._allocate(cells)
        self._rolled_back: set[int] = set()
        self.rollback: int = lib.llama_n_rs_seq(self._context)

    def _allocate(self, cells: int) -> None:
        self._params.n_ctx = max(cells, self._params.n_batch)
        _errors.clear()
        self._context = lib.llama_init_from_model(self._weights.handle, self._params)
        if not self._context:
            raise ModelUnavailableError(
                f"cannot make a cache of {cells} tokens ({_cause()}); "
                "lower context_length, kv_tokens or gpu_layers"
            )
        self.cells = cells
        self._memory = lib.llama_get_memory(self._context)
        self._batch = lib.llama_batch_ext_init(self._context)
        self._free = weakref.finalize(self, _free, self._context, self._batch, self._weights)

    def defragment(self, cells: int) -> None:
        """Move all sequences to the start of a pool of `cells`. Shared cells stay shared."""
        state = self.export(_EVERY_SEQUENCE)
        if cells != self.cells:
            self._free()
            try:
                self._allocate(cells)
            except ModelUnavailableError as error:
                raise ModelCrashedError(str(error)) from error
        self.insert(_EVERY_SEQUENCE, state)

    def decode(self, runs: Sequence[tuple[int, int, Sequence[int], int]]) -> None:
        """Evaluate runs of (sequence, position, tokens, how many of the last need logits).

        Raises `ModelCrashedError`, after which the context cannot be trusted.
        """
        lib.llama_batch_ext_clear(self._batch)
        for seq_id, start, tokens, outputs in runs:
            self._rolled_back.discard(seq_id)
            for offset, token in enumerate(tokens):
                row = lib.llama_batch_ext_add_token(self._batch, seq_id, token)
                lib.llama_batch_ext_set_pos(self._batch, row, lib.llama_pos(start + offset))
                lib.llama_batch_ext_set_output_logits(
                    self._batch, row, offset >= len(tokens) - outputs
                )
        self._process()

    def decode_image(
        self,
        seq_id: int,
        rows: NDArray[np.float32],
        positions: Iterable[tuple[int, ...]],
        causal: bool,
    ) -> None:
        """Evaluate embeddings, each at a position of up to four numbers. Raises as `decode`."""
        lib.llama_batch_ext_clear(self._batch)
        self._rolled_back.discard(seq_id)
        for row, position in zip(rows, positions, strict=True):
            embedding = lib.llama_embd(row.ctypes.data_as(_FLOATS), 1, len(row))
            index = lib.llama_batch_ext_add_embd(self._batch, seq_id, embedding)
            lib.llama_batch_ext_set_pos(self._batch, index, (lib.llama_pos * 4)(*position))
        lib.llama_set_causal_attn(self._context, causal)
        self._process()
        lib.llama_set_causal_attn(self._context, True)

    def _process(self) -> None:
        _errors.clear()
        code = lib.llama_process(self._context, lib.LLAMA_PROCESS_TYPE_DECODE, self._batch)
        if code:
            raise ModelCrashedError(
                f"llama.cpp failed to decode with code {code} ({_cause()}); "
                "if memory ran out, lower context_length, kv_tokens or gpu_layers"
            )
        _errors.clear()
        lib.llama_synchronize(self._context)
        if _errors:  # A GPU works on after the call above, and can only log what goes wrong.
            raise ModelCrashedError(f"the device failed to finish a batch ({_cause()})")
        self._weights.check_files()

    def logits(self, row: int) -> NDArray[np.float32]:
        """The logits after a row of the last batch: a writable view, good until the next."""
        pointer = lib.llama_get_logits_ith(self._context, row)
        return np.ctypeslib.as_array(pointer, (self._weights.vocabulary_size,))

    def shortest(self, seq_id: int) -> int:
        """The shortest prefix of a sequence that it can still be rewound to."""
        first: int = lib.llama_memory_seq_pos_min(self._memory, seq_id)
        if self._weights.recurrent:
            return first + 1
        return first + self._weights.window if first > 0 else 0

    def copy(self, source: int, target: int, length: int, start: int = 0) -> None:
        """Let a sequence share another's cells, at the positions from `start` to `length`."""
        if source in self._rolled_back:
            self._settle(source)
        lib.llama_memory_seq_cp(self._memory, source, target, start, length)

    def _settle(self, seq_id: int) -> None:
        """Apply a rollback now. llama.cpp leaves it to the next batch, and a copy would miss it."""
        self._rolled_back.remove(seq_id)
        flags = lib.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY
        size = lib.llama_state_seq_get_size_ext(self._context, seq_id, flags)
        state = (ctypes.c_uint8 * size)()
        lib.llama_state_seq_get_data_ext(self._context, state, size, seq_id, flags)
        if not lib.llama_state_seq_set_data_ext(self._context, state, size, seq_id, flags):
            raise ModelCrashedError("llama.cpp could not take back its own recurrent state")

    def cut(self, seq_id: int, length: int) -> None:
        if self.rollback and length:
            self._rolled_back.add(seq_id)
        if not lib.llama_memory_seq_rm(self._memory, seq_id, length, -1):
            raise ModelCrashedError(f"llama.cpp could not rewind a sequence to {length} tokens")

    def state_size(self, seq_id: int) -> int:
        return int(lib.llama_state_seq_get_size(self._context, seq_id))

    def export(self, seq_id: int) -> NDArray[np.uint8]:
        size = lib.llama_state_seq_get_size(self._context, seq_id)
        state = np.empty(size, np.uint8)
        lib.llama_state_seq_get_data(self._context, state.ctypes.data_as(_BYTES), size, seq_id)
        return state

    def insert(self, seq_id: int, state: NDArray[np.uint8]) -> None:
        """Replace a sequence with what `export` gave. The pool must have room."""
        data = state.ctypes.data_as(_BYTES)
        _errors.clear()
        if not lib.llama_state_seq_set_data(self._context, data, len(state), seq_id):
            raise ModelCrashedError(f"llama.cpp could not take back its own state ({_cause()})")

    def save(self, seq_id: int, path: Path) -> bool:
        name = os.fsencode(path)
        return bool(lib.llama_state_seq_save_file(self._context, name, seq_id, None, 0))

    def restore(self, seq_id: int, path: Path) -> bool:
        """Fill an empty sequence from `save`. Check the file first: llama.cpp trusts it."""
        tokens, count = (lib.llama_token * 1)(), ctypes.c_size_t()
        name = os.fsencode(path)
        return bool(lib.llama_state_seq_load_file(self._context, name, seq_id, tokens, 0, count))


def _free(context: int, batch: int, weights: Weights) -> None:
    """Takes `weights` only so that they outlive the context."""
    lib.llama_batch_ext_free(batch)
    lib.llama_free(context)


def build() -> str:
    """Names this version of llama.cpp and the backends that it was built with."""
    return f"{llama_cpp.__version__} {lib.llama_print_system_info().decode()}"


def quantize(source: Path, target: Path, kind: str) -> None:
    """Write `source` again as `kind`, one of `IMPORT_BITS`. Raises `ModelUnavailableError`."""
    params = lib.llama_model_quantize_default_params()
    params.ftype = getattr(lib, f"LLAMA_FTYPE_MOSTLY_{kind}")
    _errors.clear()
    if lib.llama_model_quantize(os.fsencode(source), os.fsencode(target), ctypes.byref(params)):
        raise ModelUnavailableError(f"cannot quantise to {kind} ({_cause()}); try another kind")
