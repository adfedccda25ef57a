"""Have Inductor fuse a program's operators, as C++ on a CPU and as Triton kernels on a GPU."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from maml import torch_private
from maml.compiling.optimizers import written_out
from maml.compiling.program import Program, Run, Step, Value, on_tensors
from maml.trees import map_instances

_OPTIONS = {
    # Random numbers come from PyTorch's streams, as in the eager call.
    "fallback_random": True,
    # Half precision rounds and overflows after each operator, as in the eager call. A penalty's scale
    # is chosen by where it overflows.
    "emulate_precision_casts": True,
    "compile_threads": 1,
    # The guard has checked the sizes.
    "size_asserts": False,
}
_ON_A_CPU = {
    # Threads gain nothing on small tensors, and an index error in one of them would end the process.
    "cpp.threads": 1,
    # The kernels are called from C++, not from Python.
    "cpp_wrapper": True,
}
# The code names library steps by numbers that hold only in this process, and the capture is our own.
_FOR_A_CAPTURE = {"fx_graph_cache": False, "triton.cudagraphs": False}

_library_steps = WeakValueDictionary[int, Step]()


def for_a_cpu(program: Program, inputs: list[Tensor]) -> Run:
    examples = [tensor.detach() for tensor in inputs]
    return torch_private.run_inductor(program.as_graph(written_out), examples, _OPTIONS | _ON_A_CPU)  # type: ignore[no-any-return]


def for_a_capture(program: Program, inputs: list[Tensor]) -> Run:
    """Inductor's code for what lies between the library's own steps, which it calls as they are."""
    # Inductor is not shown the inputs that only the host reads.
    read = {value for step in program.steps for value in step.reads}
    places = [place for place, value in enumerate(program.inputs) if value in read]
    graph = replace(program, inputs=[program.inputs[p] for p in places]).as_graph(written_out, _as_operator)
    examples = [inputs[place].detach() for place in places]
    code = torch_private.run_inductor(graph, examples, _OPTIONS | _FOR_A_CAPTURE)

    # The default argument keeps the library steps alive.
    def run(*inputs: Tensor, steps: list[Step] = program.steps) -> list[Tensor]:
        given = [inputs[place] for place in places]
        # Inductor may simplify a result to one of the inputs, and a CUDA graph owns its outputs.
        taken = set(map(_memory, given))
        return [output.clone() if _memory(output) in taken else output for output in code(*given)]

    return run


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _as_operator(step: Step) -> Callable[..., Any]:
    number, operator = id(step), _operator()
    _library_steps[number] = step

    def library_step(*tensors: Tensor) -> Any:
        results = iter(operator(number, list(tensors)))
        return map_instances(lambda _: next(results), _library_steps[number].result, Value)

    return library_step


@cache
def _operator() -> Any:
    """A custom operator that runs the library step of a number, into which Inductor does not look."""

    @torch.library.custom_op("maml::library_step", mutates_args=(), tags=(torch.Tag.needs_exact_strides,))
    def operator(number: int, tensors: list[Tensor]) -> list[Tensor]:
        step, results = _library_steps[number], list[Tensor]()
        map_instances(results.append, on_tensors(step)(*tensors), Tensor)
        # Inductor takes each result for a block of its own, with the strides that it was promised.
        taken = set(map(_memory, tensors))
        for place, (value, result) in enumerate(zip(step.makes, results, strict=True)):
            assert value.layout is not None
            if _memory(result) in taken or result.storage_offset() or result.stride() != value.layout.stride:
                results[place] = value.layout.empty().copy_(result)
            taken.add(_memory(result))
        return results

    @operator.register_fake
    def _(number: int, tensors: list[Tensor]) -> list[Tensor]:
        return [value.layout.empty() for value in _library_steps[number].makes if value.layout]

    return operator
