"""Hand a program to PyTorch's own machinery: Inductor, a CUDA graph, or FX as it is."""

import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.compiling.optimizers import written_out
from maml.compiling.program import Program, Step, Value

# Takes a program's inputs, and gives its outputs.
Run = Callable[..., Sequence[Tensor]]

GRAPH, INDUCTOR, CUDA_GRAPH = "a cleaned graph", "Inductor's code", "a CUDA graph"

# Inductor saves microseconds for each operator, and takes about a tenth of a second to compile one.
_FEWEST_STEPS, _MOST_STEPS = 40, 5000
_MOST_ELEMENTS = 2**17
_INDUCTOR_OPTIONS = {
    # Random numbers come from PyTorch's streams, as in the eager call.
    "fallback_random": True,
    # Threads gain nothing on small tensors, and an index error in one of them would end the process.
    "cpp.threads": 1,
    "compile_threads": 1,
    # The kernels are called from C++, not from Python.
    "cpp_wrapper": True,
    # The guard has checked the sizes.
    "size_asserts": False,
}


class Moved(Exception):
    """A tensor is no longer where a CUDA graph expects it. Nothing has run."""


def choose(program: Program, *, inductor: bool, cuda_graph: bool, shared: bool = False) -> tuple[str, str]:
    """The backend, and if that is the cleaned graph, why. `shared`: a written input overlaps another."""
    if shared:  # A CUDA graph works on copies of its inputs, and Inductor puts off its writes to the end.
        return GRAPH, "it writes to a tensor that shares memory with another that it reads"
    devices = {device for step in program.steps for device in _devices(step)}
    if any(value.layout is None for value in program.inputs):
        return GRAPH, "it draws from a generator of its own"
    if any(device.type == "cuda" for device in devices):
        return _on_gpu(program, devices) if cuda_graph else (GRAPH, "")
    steps = [step for step in program.steps if not any(value.base for value in step.makes)]
    elements = sum(prod(value.layout.size) for step in steps for value in step.makes if value.layout)
    routed = not all(torch_private.is_operator(step.operator) for step in steps)
    if not inductor or devices != {torch.device("cpu")}:
        return GRAPH, ""
    if torch.are_deterministic_algorithms_enabled():
        return GRAPH, "Inductor rounds differently, and deterministic mode is on"
    if routed or elements > _MOST_ELEMENTS * len(steps) or "aten::batch_norm_update_stats" in program.names():
        return GRAPH, "its time goes to convolutions or large tensors, where Inductor gains nothing"
    if not _FEWEST_STEPS <= len(steps) <= _MOST_STEPS:
        return GRAPH, f"Inductor does not pay for {len(steps):,} operators"
    return (INDUCTOR, "") if torch_private.has_cpp_compiler() else (GRAPH, "Inductor finds no C++ compiler")


def _on_gpu(program: Program, devices: set[torch.device]) -> tuple[str, str]:
    if len(devices - {torch.device("cpu")}) > 1 or any(len(_devices(step)) > 1 for step in program.steps):
        return GRAPH, "it moves tensors between devices, which a CUDA graph cannot"
    if any(step.result is None and not step.writes for step in program.steps):
        return GRAPH, "it waits for the device to check a result, which a CUDA graph cannot"
    return CUDA_GRAPH, ""


def _devices(step: Step) -> set[torch.device]:
    return {value.layout.device for value in (*step.reads, *step.makes) if value.layout}


def as_graph(program: Program) -> Run:
    return program.with_fewer_views().as_graph(_quickest_spelling).forward  # type: ignore[no-any-return]


def _quickest_spelling(operator: Any) -> Any:
    return torch.as_strided if operator is torch.ops.aten.as_strided.default else operator


def by_inductor(program: Program, inputs: list[Tensor]) -> Run:
    examples = [tensor.detach() for tensor in inputs]
    return torch_private.run_inductor(program.as_graph(written_out), examples, dict(_INDUCTOR_OPTIONS))  # type: ignore[no-any-return]


class CudaGraph:
    """Making one runs the program, with its writes and its random draws.

    Inputs that are `settled`, such as parameters, are used where they lie. The others are copied in.
    """

    def __init__(self, program: Program, inputs: list[Tensor], settled: list[bool]) -> None:
        on_device, on_host = (_part(program, cuda) for cuda in (True, False))
        self._order = [[*on_device.outputs, *on_host.outputs].index(value) for value in program.outputs]
        self._on_host, self._lock = as_graph(on_host), threading.Lock()
        cuda = [place for place, tensor in enumerate(inputs) if tensor.is_cuda]
        self._addresses = {place: inputs[place].data_ptr() for place in cuda if settled[place]}
        self._copied = {place: _stand_in(inputs[place]) for place in cuda if not settled[place]}
        self._written = [place for place in program.written if place in self._copied]
        self._static = [self._copied.get(place, tensor) for place, tensor in enumerate(inputs)]
        with torch.cuda.device(inputs[cuda[0]].device if cuda else None):
            outputs, self._replay = _capture(as_graph(on_device), self._static)
        self._outputs = dict(enumerate(outputs))
        for output in self._outputs.values():
            output.zero_()  # So that a replay which does nothing cannot pass for a right one.

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        if any(inputs[place].data_ptr() != address for place, address in self._addresses.items()):
            raise Moved
        with self._lock:
            for place, static in self._copied.items():
                _without_repeats(static).copy_(_without_repeats(inputs[place]))
            self._replay()
            for place in self._written:
                inputs[place].copy_(self._copied[place])
            # The next replay overwrites the graph's own.
            outputs = [*torch_private.copies(self._outputs).values(), *self._on_host(*inputs)]
        return [outputs[place] for place in self._order]


def _capture(run: Run, inputs: list[Tensor]) -> tuple[Sequence[Tensor], Callable[[], None]]:
    """The outputs, and a function that computes them again in the same memory."""
    # Libraries set up their handles and workspaces on first use of a stream, which cannot be captured.
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        run(*inputs)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
        return run(*inputs), graph.replay


def _part(program: Program, cuda: bool) -> Program:
    """The steps on the GPU, or the others: counters on the host, and views of the inputs."""

    def belongs(value: Value) -> bool:
        return (value.layout.device.type == "cuda" and value.root not in inputs) == cuda  # type: ignore[union-attr]

    inputs = set(program.inputs)
    steps = [
        step
        for step in program.steps
        if any(device.type == "cuda" for device in _devices(step)) == cuda
        or (step.makes and all(value.root in inputs for value in step.makes))
    ]
    return replace(program, steps=steps, outputs=list(filter(belongs, program.outputs))).cleaned()


def _stand_in(tensor: Tensor) -> Tensor:
    copy = tensor.new_empty_strided(tensor.shape, tensor.stride())
    _without_repeats(copy).copy_(_without_repeats(tensor))
    return copy


def _without_repeats(tensor: Tensor) -> Tensor:
    """Nothing can be copied into an expanded tensor."""
    if 0 not in tensor.stride():
        return tensor
    return tensor[tuple(slice(None) if stride else slice(1) for stride in tensor.stride())]
