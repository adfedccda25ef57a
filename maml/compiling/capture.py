"""Capture a CUDA graph, and leave the process as it was if that cannot be done."""

import threading
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml.compiling.program import Program, Run
from maml.torch_private import facts_of

_WAIT = "called a synchronizing CUDA operation"


class WaitsForDevice(Exception):
    """An operator makes the host wait for the GPU, so a capture would fail."""


def warm_up(program: Program, inputs: list[Tensor]) -> torch.cuda.Stream:
    """Run the program on a new stream, which is then ready for its capture. Raises `WaitsForDevice`.

    Libraries set up their handles and workspaces on first use of a stream, which cannot be captured.
    The library's own steps are not watched: they wait only to time their kernels, and never in a capture.
    """
    run = program.with_fewer_views().as_graph(_refusing_to_wait).forward
    current, stream = torch.cuda.current_stream(), torch.cuda.Stream()
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            run(*inputs)
    finally:
        current.wait_stream(stream)
    return stream


def capture(
    run: Run, inputs: list[Tensor], stream: torch.cuda.Stream
) -> tuple[Sequence[Tensor], Callable[[], None]]:
    """Capture `run`. Returns its outputs, and a function that computes them again in the same memory."""
    current, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    capturing = partial(torch.cuda.graph, capture_error_mode="thread_local")
    try:
        with capturing(graph, stream=stream):
            return run(*inputs), graph.replay
    except BaseException:
        # After a failed capture, PyTorch 2.11 stays on its stream, and its generator refuses every draw
        # until another capture succeeds. Both the fault and this repair were seen on an H100.
        torch.cuda.set_stream(current)
        with capturing(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            torch.zeros(1, device="cuda")
        raise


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
