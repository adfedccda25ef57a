"""Hand a program to PyTorch's own machinery: Inductor, a CUDA graph, or FX as it is."""

import torch
from torch import Tensor

from maml import torch_private
from maml.compiling.cuda_graph import obstacle
from maml.compiling.launches import with_fewer_launches
from maml.compiling.optimizers import written_out
from maml.compiling.program import Program, Run

GRAPH, INDUCTOR, CUDA_GRAPH = "a cleaned graph", "Inductor's code", "a CUDA graph"

# Inductor saves microseconds for each operator, and takes about a tenth of a second to compile one.
_FEWEST_STEPS, _MOST_STEPS = 40, 5000
_MOST_ELEMENTS = 2**17
_INDUCTOR_OPTIONS = {
    # Random numbers come from PyTorch's streams, as in the eager call.
    "fallback_random": True,
    # Half precision rounds and overflows after each operator, as in the eager call. A penalty's scale
    # is chosen by where it overflows.
    "emulate_precision_casts": True,
    # Threads gain nothing on small tensors, and an index error in one of them would end the process.
    "cpp.threads": 1,
    "compile_threads": 1,
    # The kernels are called from C++, not from Python.
    "cpp_wrapper": True,
    # The guard has checked the sizes.
    "size_asserts": False,
}


def choose(program: Program, *, inductor: bool, cuda_graph: bool, shared: bool = False) -> tuple[str, str]:
    """The best backend for `program`, and the reason if that is only the cleaned graph.

    `shared` says that the program writes to an input which overlaps another in memory.
    """
    if shared:  # A CUDA graph works on copies of its inputs, and Inductor puts off its writes to the end.
        return GRAPH, "it writes to a tensor that shares memory with another that it reads"
    devices = {device for step in program.steps for device in step.devices}
    if any(value.layout is None for value in program.inputs):
        return GRAPH, "it draws from a generator of its own"
    if any(device.type == "cuda" for device in devices):
        why = obstacle(program) if cuda_graph else ""
        return (CUDA_GRAPH, "") if why is None else (GRAPH, why)
    steps = [step for step in program.steps if not step.is_view]
    elements = sum(value.elements for step in steps for value in step.makes)
    routed = not all(torch_private.is_operator(step.operator) for step in steps)
    updates_statistics = any(step.name == "aten::batch_norm_update_stats" for step in program.steps)
    if not inductor or devices != {torch.device("cpu")}:
        return GRAPH, ""
    if torch.are_deterministic_algorithms_enabled():
        return GRAPH, "Inductor rounds differently, and deterministic mode is on"
    if routed or elements > _MOST_ELEMENTS * len(steps) or updates_statistics:
        return GRAPH, "its time goes to convolutions or large tensors, where Inductor gains nothing"
    if not _FEWEST_STEPS <= len(steps) <= _MOST_STEPS:
        return GRAPH, f"Inductor does not pay for {len(steps):,} operators"
    return INDUCTOR, ""


def as_graph(program: Program) -> Run:
    return with_fewer_launches(program).as_function()


def by_inductor(program: Program, inputs: list[Tensor]) -> Run:
    examples = [tensor.detach() for tensor in inputs]
    return torch_private.run_inductor(program.as_graph(written_out), examples, dict(_INDUCTOR_OPTIONS))  # type: ignore[no-any-return]
