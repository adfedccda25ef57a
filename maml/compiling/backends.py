"""The ways to replay a program, and the ladder of those that are worth trying for one."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from maml import torch_private
from maml.compiling import inductor, streams
from maml.compiling.cuda_graph import obstacle
from maml.compiling.launches import with_fewer_launches
from maml.compiling.program import Program, Run


@dataclass(frozen=True)
class Backend:
    name: str
    captured: bool = False
    by_inductor: bool = False
    on_streams: bool = False
    #: How many comparisons it may fail. A kernel may still be tuned, or an optimiser take its first step.
    comparisons: int = 3
    #: For how many seconds a signature must have been in use before this is built.
    delay: float = 0.0


GRAPH = Backend("a cleaned graph")
INDUCTOR = Backend("Inductor's code", by_inductor=True)
CUDA_GRAPH = Backend("a CUDA graph", captured=True)
# A race between streams might not show a second time.
CUDA_STREAMS = Backend("a CUDA graph on several streams", captured=True, on_streams=True, comparisons=1)
CUDA_INDUCTOR = Backend("a CUDA graph with Inductor's code", captured=True, by_inductor=True)

# Inductor saves microseconds for each operator, and takes about a tenth of a second to compile one.
_FEWEST_STEPS, _MOST_STEPS = 40, 5000
_MOST_ELEMENTS = 2**17
# Beside convolutions or large tensors, Inductor saves a GPU about a tenth, and takes a minute to build.
_SECONDS_TO_REPAY = 600.0
# The graph on several streams may take this share of the GPU's free memory.
_SHARE_FOR_STREAMS = 0.25


class Declined(Exception):
    """A backend is not built, for a reason that is no fault."""


def ladder(
    program: Program, *, inductor: bool, cuda_graph: bool, shared: bool, may_time: bool
) -> tuple[list[Backend], str]:
    """The backends to try in turn, each in place of the one before, and the reason if there are not more.

    `shared` says that the program writes to an input which overlaps another in memory.
    """
    if shared:  # A CUDA graph works on copies of its inputs, and Inductor puts off its writes to the end.
        return [GRAPH], "it writes to a tensor that shares memory with another that it reads"
    if any(value.layout is None for value in program.inputs):
        return [GRAPH], "it draws from a generator of its own"
    devices = {device for step in program.steps for device in step.devices}
    steps = [step for step in program.steps if not step.is_view]
    elements = sum(value.elements for step in steps for value in step.makes)
    is_heavy = elements > _MOST_ELEMENTS * len(steps) or any(
        not torch_private.is_operator(step.operator) or step.name == "aten::batch_norm_update_stats"
        for step in steps
    )
    if any(device.type == "cuda" for device in devices):
        if (why := obstacle(program) if cuda_graph else "") is not None:
            return [GRAPH], why
        if len(steps) < _FEWEST_STEPS:
            return [CUDA_GRAPH], ""
        if not may_time:
            return [CUDA_GRAPH], "a deterministic run times no streams and no code of Inductor's"
        fused = replace(CUDA_INDUCTOR, delay=_SECONDS_TO_REPAY * is_heavy)
        return [CUDA_GRAPH, CUDA_STREAMS, *[fused] * (inductor and len(steps) <= _MOST_STEPS)], ""
    if not inductor or devices != {torch.device("cpu")}:
        return [GRAPH], ""
    if torch.are_deterministic_algorithms_enabled():
        return [GRAPH], "Inductor rounds differently, and deterministic mode is on"
    if is_heavy:
        return [GRAPH], "its time goes to convolutions or large tensors, where Inductor gains nothing"
    if not _FEWEST_STEPS <= len(steps) <= _MOST_STEPS:
        return [GRAPH], f"Inductor does not pay for {len(steps):,} operators"
    return [GRAPH, INDUCTOR], "Inductor waits for the call to recur"


def missing_compiler(backend: Backend) -> str | None:
    """What Inductor lacks to build this backend. Asking imports Inductor."""
    if backend.captured:
        return None if torch_private.has_triton() else "Inductor finds no Triton that works on this GPU"
    return None if torch_private.has_cpp_compiler() else "Inductor finds no C++ compiler"


def as_function(backend: Backend, program: Program, inputs: list[Tensor]) -> Run:
    """What the backend runs, or what it captures if it is a CUDA graph. Nothing of the program runs yet."""
    if backend.by_inductor:
        return (inductor.for_a_capture if backend.captured else inductor.for_a_cpu)(program, inputs)
    return _on_streams(with_fewer_launches(program)) if backend.on_streams else as_graph(program)


def as_graph(program: Program) -> Run:
    return with_fewer_launches(program).as_function()


def _on_streams(program: Program) -> Run:
    launches = streams.assign_streams(program)
    if not any(launch.stream for launch in launches.values()):
        raise Declined("each of its operators needs the one before")
    if (needed := streams.bytes_needed(program, launches)) > _SHARE_FOR_STREAMS * _free_bytes():
        raise Declined(f"several streams would hold {needed / 2**20:,.0f} MiB, too much of the free memory")
    return streams.on_streams(program, launches)


def _free_bytes() -> int:
    torch.cuda.empty_cache()  # A capture does so anyway.
    return torch.cuda.mem_get_info()[0]
