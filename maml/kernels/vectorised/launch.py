"""Compile a loop on first use, keep it on disk, and run it on PyTorch's own threads.

Numba's threads would be a second pool that spins against PyTorch's, and that does not survive a fork.
"""

import ctypes
import hashlib
import importlib
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml.kernels.kernel import announce_compiling, off_the_clock, why_not_by_address
from maml.kernels.layout import dense

DTYPES = (torch.float32, torch.float64)
# Waking a thread costs about as much as this many vector operations.
_WORK_PER_THREAD = 20_000
_HOME = Path(__file__).parent


class Processor(NamedTuple):
    name: str
    vector_bytes: int
    registers: int

    def lanes(self, dtype: torch.dtype) -> int:
        return self.vector_bytes // dtype.itemsize


def obstacle(*tensors: Tensor | None) -> str | None:
    """Why a loop cannot take these tensors, if it cannot. Asking loads Numba."""
    return why_not_by_address("a vectorised kernel", tensors) or missing()


def description() -> str:
    return f"vectorised loops ({processor().name})"


@cache
def missing() -> str | None:
    """What the installation lacks."""
    try:
        with off_the_clock():
            _target()
    except Exception as error:  # It also refuses a NumPy that is newer than itself.
        return f"the vectorised kernels need Numba (pip install numba), which failed to load: {error}"
    if importlib.import_module("numba").config.DISABLE_JIT:
        return "the vectorised kernels are off, as NUMBA_DISABLE_JIT is set"
    return None if _parallel_for() else "the vectorised kernels find no torch_parallel_for in this PyTorch"


@cache
def processor() -> Processor:
    """What Numba compiles for, which `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` can change."""
    triple, _, features = _target()
    if "+avx512f" in features:
        return Processor("AVX-512", 64, 32)
    if "+avx2" in features:
        return Processor("AVX2", 32, 16)
    return (
        Processor("NEON", 16, 32) if triple.startswith(("aarch64", "arm64")) else Processor("128-bit", 16, 16)
    )


def _target() -> tuple[str, str, str]:
    from numba.core.registry import cpu_target

    return cpu_target.target_context.codegen().magic_tuple()  # type: ignore[no-any-return]


def workers_for(work: int) -> int:
    return max(1, min(torch.get_num_threads(), work // _WORK_PER_THREAD))


def packed(plan: Sequence[Any]) -> bytes:
    """Numbers, tuples of them and NumPy tables, as `vectors.read` takes them. The caller keeps the tables."""
    return b"".join(
        packed(field)
        if isinstance(field, tuple)
        else struct.pack("d", field)
        if isinstance(field, float)
        else struct.pack("2q", field.ctypes.data, field.size)
        if getattr(field, "ndim", 0)
        else struct.pack("q", field)
        for field in plan
    )


def operand(tensor: Tensor, size: tuple[int, ...], dtype: torch.dtype, channels_last: bool = False) -> Tensor:
    """`tensor`, dense. A loop checks nothing, and a saved tensor may have been converted or freed since."""
    if tensor.shape != size or tensor.dtype != dtype or not tensor.is_cpu:
        raise RuntimeError(
            f"Expected a {dtype} tensor of size {size} on the CPU, but found a {tensor.dtype} tensor of size "
            f"{tuple(tensor.shape)} on {tensor.device}. Was it changed between the forward and backward pass?"
        )
    if (stored := tensor.untyped_storage().nbytes()) and (copy := dense(tensor, channels_last)) is not tensor:
        return copy
    if stored < (tensor.storage_offset() + tensor.numel()) * dtype.itemsize:
        raise RuntimeError(f"The storage of a tensor of size {size} has been freed or cut short.")
    return tensor


def memories(*tensors: Tensor | None) -> bytes:
    """What comes before the plan. The tensors must be dense. None is a memory of no elements."""
    numbers = [n for t in tensors for n in ((0, 0) if t is None else (t.data_ptr(), t.numel()))]
    return struct.pack(f"{len(numbers)}q", *numbers)


@cache
@off_the_clock()
def compiled(module: str, name: str, dtype: torch.dtype, *constants: int) -> Callable[[int, bytes], None]:
    """The loop that the function `name` makes for these constants. It takes a count of workers."""
    import numba

    make = getattr(importlib.import_module(f"{__package__}.loops.{module}"), name)
    loop = make(getattr(numba, str(dtype).removeprefix("torch.")), *constants)
    checked = bool(numba.config.BOUNDSCHECK)
    # Numba's cache sees no change in another file, and its index is not safe against other processes. So
    # everything that the code depends on goes into the name, and each name has a single entry.
    versions = numba.__version__, sys.implementation.cache_tag
    key = repr((dtype, constants, checked, processor(), _target(), versions, _sources()))
    loop.__qualname__ = f"{name}_{hashlib.sha256(key.encode()).hexdigest()[:16]}"
    signature = numba.void(numba.int64, numba.int64, numba.int64)
    compile_ = numba.njit if checked else numba.cfunc
    try:
        with _sound_cache(loop):
            code = compile_(signature, cache=True, error_model="numpy")(loop)
    except (OSError, RuntimeError):  # No folder for the cache can be written.
        code = compile_(signature, error_model="numpy")(loop)
    if not (checked or code.cache_hits):
        announce_compiling("CPU")

    def on_this_thread(workers: int, arguments: bytes) -> None:
        """An IndexError could not leave one of PyTorch's threads."""
        code(0, workers, ctypes.cast(ctypes.c_char_p(arguments), ctypes.c_void_p).value)

    def on_threads(workers: int, arguments: bytes) -> None:
        if _parallel_for()(0, workers, 1, code.address, arguments):
            raise RuntimeError("PyTorch could not start the threads of a native kernel.")

    return on_this_thread if checked else on_threads


@contextmanager
def _sound_cache(loop: Callable[..., None]) -> Iterator[None]:
    """Removes the loop's cached files unless they match their checksum. Numba would run damaged code."""
    from numba.core.caching import FunctionCache

    folder, name = Path(FunctionCache(loop).cache_path), loop.__qualname__
    checksum = folder / f"{name}.sha256"

    def files() -> list[Path]:
        return sorted(folder.glob(f"*.{name}-*.nb[ci]"))

    def digest() -> bytes:
        return hashlib.sha256(b"".join(file.read_bytes() for file in files())).digest()

    stored = checksum.read_bytes() if checksum.exists() else None
    if stored != digest():
        for file in files():
            file.unlink(missing_ok=True)
    yield
    with suppress(OSError):  # The next process then compiles it again.
        if (now := digest()) != stored:
            checksum.write_bytes(now)


@cache
def _sources() -> bytes:
    return b"".join(path.read_bytes() for path in sorted(_HOME.rglob("*.py")))


@cache
def _parallel_for() -> Any:
    """From PyTorch's stable C interface."""
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        if path.suffix in (".so", ".dylib", ".dll"):
            function = getattr(ctypes.CDLL(str(path)), "torch_parallel_for", None)
            if function is not None:
                function.argtypes = (*[ctypes.c_int64] * 3, ctypes.c_void_p, ctypes.c_char_p)
            return function
    return None
