"""Find the operators that make the host wait for the GPU, which no CUDA graph can hold."""

import threading
import warnings
from collections.abc import Callable
from typing import Any

import torch

from maml.compiling.program import Program, Run
from maml.torch_private import facts_of

_WAIT = "called a synchronizing CUDA operation"


class WaitsForDevice(Exception):
    """An operator makes the host wait for the GPU, so a capture would fail."""


def refusing_waits(program: Program) -> Run:
    """The program as a function that raises `WaitsForDevice` at such an operator.

    The library's own steps are not watched: they wait only to time their kernels, and never in a capture.
    """
    return program.with_fewer_views().as_graph(_refusing_to_wait).forward  # type: ignore[no-any-return]


def _refusing_to_wait(operator: Any) -> Callable[..., Any]:
    def watched(*args: Any, **kwargs: Any) -> Any:
        results = []
        if _waits(lambda: results.append(operator(*args, **kwargs))):
            raise WaitsForDevice(f"{facts_of(operator).name} waits for the device, which a CUDA graph cannot")
        return results[0]

    return watched


def _waits(call: Callable[[], None]) -> bool:
    """Whether `call` waits for the GPU. The debug mode only warns, as "error" would raise in all threads."""
    threads, show, mode = [], warnings.showwarning, torch.cuda.get_sync_debug_mode()

    def notice(message: Any, *where: Any, **keywords: Any) -> None:
        if _WAIT in str(message):
            threads.append(threading.get_ident())
        else:
            show(message, *where, **keywords)

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Synchronization debug mode is a prototype")
        warnings.filterwarnings("always", _WAIT)
        warnings.showwarning = notice
        try:
            torch.cuda.set_sync_debug_mode("warn")
            _WithPythonWarnings.apply(call)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return threading.get_ident() in threads


class _WithPythonWarnings(torch.autograd.Function):
    """Within `apply`, C++ warnings become Python's. An operator of `torch.ops` alone would print them."""

    @staticmethod
    def forward(ctx: Any, call: Callable[[], None]) -> None:
        call()
