"""Capture a CUDA graph, and leave the process as it was if that fails."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar
from weakref import WeakValueDictionary

import torch

T = TypeVar("T")

# `torch.cuda.Stream()` hands out this many streams of each priority, round and round.
_POOL_SIZE = 32


class _Claim:
    """Lives as long as its stream. In PyTorch 2.11, a weak reference to a stream outlives it and crashes."""


_in_use = WeakValueDictionary[int, _Claim]()


def own_stream(device: torch.device | None = None) -> torch.cuda.Stream:
    """A stream that no other caller gets while this object lives. A graph must keep those that it uses.

    A graph holds the address of each stream's cuBLAS workspace, and PyTorch frees a workspace when any
    graph that was captured on its stream is deleted.
    """
    for priority in (0, -1, -2, -3):
        for _ in range(_POOL_SIZE):
            stream, claim = torch.cuda.Stream(device, priority), _Claim()
            if _in_use.setdefault(stream.cuda_stream, claim) is claim:
                vars(stream)["claim"] = claim
                return stream
    raise RuntimeError("other CUDA graphs use all of PyTorch's streams")


def warm_up(run: Callable[[], object], stream: torch.cuda.Stream | None = None) -> torch.cuda.Stream:
    """Call `run` on `stream` or a new one, which is then ready for its capture.

    Libraries set up their handles and workspaces on first use of a stream, which cannot be captured.
    """
    current, stream = torch.cuda.current_stream(), own_stream() if stream is None else stream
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
            return run(), partial(_replay, graph, stream)
    except BaseException:
        # After a failed capture, PyTorch 2.11 stays on its stream, and its generator refuses every draw
        # until another capture succeeds. Both the fault and this repair were seen on an H100.
        torch.cuda.set_stream(current)
        with capturing(torch.cuda.CUDAGraph(), stream=own_stream()):
            torch.zeros(1, device="cuda")
        raise


def _replay(graph: torch.cuda.CUDAGraph, stream: torch.cuda.Stream) -> None:
    """It replays on the current stream. The capture's `stream` is only kept from other graphs."""
    graph.replay()
