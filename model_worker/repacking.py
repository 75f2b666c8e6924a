"""Keeps a model's matrices in two layouts, and gives each batch the one that suits its width.

On an x86 processor, llama.cpp multiplies a few tokens fastest by weights that it has repacked, and
many tokens fastest by the plain ones in the file. It chooses once, as it loads. Here the model is
loaded plain, which only maps the file, and each matrix gets a repacked twin. The kernel that runs
depends on three fields of a tensor, so changing those changes the layout.
"""

import ctypes
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from itertools import takewhile
from typing import Any, NamedTuple

from llama_cpp._ggml import libggml

_Q4_K = 12  # ggml_type. It alone has both a repacked and a tiled kernel on x86.
_INTERLEAVED_ROWS = 8
_WIDEST_REPACKED = 16
_MOST_PLAIN_BATCHES = 100  # By then, narrow batches have lost about as long as repacking takes.
_OBJECT_HEADER = 32  # The bytes that ggml puts before each tensor.


class Tensor(ctypes.Structure):
    """`struct ggml_tensor`, from ggml.h."""


Tensor._fields_ = [
    ("type", c_int),
    ("buffer", c_void_p),
    ("ne", ctypes.c_int64 * 4),
    ("nb", c_size_t * 4),
    ("op", c_int),
    ("op_params", ctypes.c_int32 * 16),
    ("flags", ctypes.c_int32),
    ("src", POINTER(Tensor) * 10),
    ("view_src", c_void_p),
    ("view_offs", c_size_t),
    ("data", c_void_p),
    ("name", ctypes.c_char * 64),
    ("extra", c_void_p),
    ("padding", ctypes.c_char * 8),
]


def ggml(name: str, result: Any, *parameters: Any) -> Any:
    """A function of ggml's C interface, which llama-cpp-python does not bind."""
    return ctypes.CFUNCTYPE(result, *parameters)((f"ggml_{name}", libggml))


_op_name = ggml("op_name", c_char_p, c_int)
_size = ggml("nbytes", c_size_t, POINTER(Tensor))
_fill = ggml("backend_tensor_set", None, POINTER(Tensor), c_void_p, c_size_t, c_size_t)


class _Layouts(NamedTuple):
    tensor: Tensor  # The model's own.
    plain: Tensor
    repacked: Tensor


def knows_tensors() -> bool:
    """Whether `Tensor` is laid out as in this build of ggml. If not, it must not be written to."""
    probe = Tensor(data=1)
    name, data = (ggml(f"get_{field}", c_void_p, POINTER(Tensor)) for field in ("name", "data"))
    return bool(
        ggml("tensor_overhead", c_size_t)() == _OBJECT_HEADER + ctypes.sizeof(Tensor)
        and name(probe) == ctypes.addressof(probe) + Tensor.name.offset
        and data(probe) == probe.data
    )


def find_matrices(visit_graph: Callable[[Callable[[int], None]], None]) -> list[Tensor]:
    """The weights that can be repacked, and that the graph uses for nothing but products.

    `visit_graph` calls its argument with the address of each node.
    """
    only_products: dict[int, bool] = {}

    def visit(address: int) -> None:
        node = Tensor.from_address(address)
        for index, source in enumerate(node.src):
            if source and source.contents.type == _Q4_K:
                product = index == 0 and _op_name(node.op) == b"MUL_MAT"
                weight = ctypes.addressof(source.contents)
                only_products[weight] = only_products.get(weight, True) and product

    visit_graph(visit)
    found = (Tensor.from_address(weight) for weight, only in only_products.items() if only)
    return [t for t in found if not (t.view_src or t.ne[2] > 1 or t.ne[1] % _INTERLEAVED_ROWS)]


class Repacker:
    """Makes the twins of `matrices`. With none, or no memory for them, it does nothing.

    That takes seconds, which a first short answer would not win back. So the twins are made in idle
    time, or else once enough narrow batches have gone without them. It owns the twins' memory, so
    it must be kept for as long as the model is run.
    """

    def __init__(self, matrices: list[Tensor], threads: int) -> None:
        self.pending: list[_Layouts] = []
        self._made: list[_Layouts] = []
        self._threads, self._narrow_batches = threads, 0
        self._repacked = False
        allocate = ggml("backend_buft_alloc_buffer", c_void_p, c_void_p, c_size_t)
        if not (matrices and (buffer := allocate(_buffer_type(), sum(map(_size, matrices))))):
            return
        weakref.finalize(self, ggml("backend_buffer_free", None, c_void_p), buffer)
        place = ggml("backend_tensor_alloc", c_int, c_void_p, POINTER(Tensor), c_void_p)
        address = ggml("backend_buffer_get_base", c_void_p, c_void_p)(buffer)
        for tensor in matrices:
            plain, twin = Tensor.from_buffer_copy(tensor), Tensor.from_buffer_copy(tensor)
            twin.buffer = twin.data = None
            place(buffer, twin, address)
            address += _size(plain)
            self.pending.append(_Layouts(tensor, plain, twin))

    def repack_some(self) -> None:
        """Take so few matrices that a request which arrives meanwhile hardly waits."""
        self._repack(2 * self._threads)

    def repack_all(self) -> None:
        self._repack(len(self.pending))

    def before_batch(self, width: int) -> None:
        narrow = width <= _WIDEST_REPACKED
        self._narrow_batches += narrow
        if self.pending and self._narrow_batches > _MOST_PLAIN_BATCHES:
            self.repack_all()
        if narrow != self._repacked:
            self._use(repacked=narrow)

    def _repack(self, count: int) -> None:
        due, self.pending = self.pending[:count], self.pending[count:]
        with ThreadPoolExecutor(self._threads) as pool:
            for _, plain, twin in due:
                pool.submit(_fill, twin, plain.data, 0, _size(plain))
        self._made += due
        self._use(self._repacked)

    def _use(self, repacked: bool) -> None:
        self._repacked = repacked
        for tensor, plain, twin in self._made:
            chosen = twin if repacked else plain
            tensor.buffer, tensor.data, tensor.extra = chosen.buffer, chosen.data, chosen.extra


def _buffer_type() -> int:
    """The kind of buffer that repacks whatever is written to it."""
    device = ggml("backend_dev_by_name", c_void_p, c_char_p)(b"CPU")
    backend = ggml("backend_dev_backend_reg", c_void_p, c_void_p)(device)
    function = ggml("backend_reg_get_proc_address", c_void_p, c_void_p, c_char_p)
    listing = function(backend, b"ggml_backend_dev_get_extra_bufts")
    kinds = takewhile(bool, ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(listing)(device))
    name = ggml("backend_buft_name", c_char_p, c_void_p)
    return int(next(kind for kind in kinds if name(kind) == b"CPU_REPACK"))
