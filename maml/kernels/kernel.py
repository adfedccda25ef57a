"""What the policy knows of a kernel. A back end is a folder whose `KERNELS` lists some of these."""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from maml import torch_private


@dataclass(frozen=True)
class Kernel:
    """One way to compute an operator. It uses no autograd and no autocast, and never returns a view."""

    name: str
    route: str
    #: Takes a shape, a direction and that direction's operands. None stands for the operator's plain form,
    #: which `maml.ops` writes in PyTorch's own differentiable operators.
    run: Callable[..., Any] | None
    #: The kernel's words in the report, for a shape.
    describe: Callable[[Any], str]
    #: Whether it serves a shape's operator, device, dtype and sizes. Asking loads no compiler.
    takes: Callable[[Any], bool] = lambda shape: True
    #: Whether its first use waits for a compiler, so that a one-off call should do without it.
    compiled: bool = False
    #: Why it cannot take the given tensors just now, if it cannot.
    obstacle: Callable[..., str | None] | None = None
    #: For a shape and a direction that will recur and may not be timed, why this kernel should be used.
    rule: Callable[[Any, str], str | None] = lambda shape, direction: None
    #: How much slower than the others it may be in a race and still win, for gains that the race hides.
    head_start: float = 1.0
    #: Which of PyTorch's flags decides whether it may round float32: "conv" or "matmul".
    rounds_like: str = "conv"
    #: Whether it is compared with another kernel before its first use for each shape, on every route.
    needs_comparison: bool = False
    #: Whether a convolution's `run` takes a second pair of operands after the bias, and adds their result.
    takes_pairs: bool = False


def why_not_by_address(kernel: str, tensors: tuple[Tensor | None, ...]) -> str | None:
    """Why a kernel that reads memory directly, and so passes PyTorch's dispatcher by, may not run now."""
    if not torch_private.is_eager() and (
        torch_private.dispatch_modes() or torch_private.fx_tracing() or torch.jit.is_tracing()
    ):
        return f"a tracer or a dispatch mode would not see {kernel}"
    return None if torch_private.have_plain_memory(*tensors) else f"{kernel} needs plain tensors"


class _Local(threading.local):
    compile_seconds = 0.0


_local = _Local()


def clock() -> float:
    """A clock in seconds that stands still while this thread compiles or loads a kernel."""
    return perf_counter() - _local.compile_seconds


def take_off_the_clock(seconds: float) -> None:
    _local.compile_seconds += seconds


@contextmanager
def off_the_clock() -> Iterator[None]:
    start = clock()  # So that what is taken off inside is not taken off twice.
    try:
        yield
    finally:
        take_off_the_clock(clock() - start)


@cache
def announce_compiling(device: str) -> None:
    """Print the compile notice once, and only to a terminal, where someone would wonder at the wait."""
    if sys.stderr is not None and sys.stderr.isatty():
        print(
            f"Compiling {device} kernels. Each takes a few seconds, and is cached on disk.", file=sys.stderr
        )
