"""Capture a CUDA graph, and leave the process as it was if that fails."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch

T = TypeVar("T")


def warm_up(run: Callable[[], object], stream: torch.cuda.Stream | None = None) -> torch.cuda.Stream:
    """Call `run` on `stream` or a new one, which is then ready for its capture.

    Libraries set up their handles and workspaces on first use of a stream, which cannot be captured.
    """
    current, stream = torch.cuda.current_stream(), torch.cuda.Stream() if stream is None else stream
    stream.wait_stream(current)
    try:
        with torch.cuda.stream(stream):
            run()
    finally:
        current.wait_stream(stream)
    return stream


def capture(run: Callable[[], T], stream: torch.cuda.Stream) -> tuple[T, Callable[[], None]]:
    """Capture `run`. Returns its outputs, and a function that computes them again in the same memory."""
    current, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
    capturing = partial(torch.cuda.graph, capture_error_mode="thread_local")
    try:
        with capturing(graph, stream=stream):
            return run(), graph.replay
    except BaseException:
        # After a failed capture, PyTorch 2.11 stays on its stream, and its generator refuses every draw
        # until another capture succeeds. Both the fault and this repair were seen on an H100.
        torch.cuda.set_stream(current)
        with capturing(torch.cuda.CUDAGraph(), stream=torch.cuda.Stream()):
            torch.zeros(1, device="cuda")
        raise
