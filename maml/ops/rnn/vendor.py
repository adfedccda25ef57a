"""A recurrent layer on the vendor's kernel, whose higher derivatives come from the time loop.

The forward pass and the first derivative are one autograd Function each. The backward of the second one
runs the layer again as a loop, so only a caller who differentiates a gradient pays for that.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from threading import RLock
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge, saved_tensors_hooks

from maml import torch_private
from maml.errors import first_sentence
from maml.kernels.refusals import classify
from maml.ops.context import own_hooks, requested_of, without_autocast

Gradients = Sequence[Tensor | None]
HIGHER_ORDER = "a higher derivative was asked for"


class Ways(NamedTuple):
    """Two ways from a layer's input, states and weights to its results. It holds none of those tensors."""

    kernel: Callable[..., Sequence[Tensor]]
    loop: Callable[..., Sequence[Tensor]]
    # Calls a function under the flags that the kernel needs, in either direction.
    launch: Callable[[Callable[[], Any]], Any]
    # Tells the report why a backward pass took the loop.
    note: Callable[[str], None]


def run(ways: Ways, operands: Sequence[Tensor]) -> tuple[Tensor, ...]:
    return _Forward.apply(*operands, ways)  # type: ignore[no-any-return]


def why_traced() -> str | None:
    """A list of operators would miss that the kernel's backward writes to what its forward has saved."""
    traced = torch_private.is_recording() or torch_private.fx_tracing() or torch_private.replaying_operators()
    return "its operators are being recorded" if traced else None


def why_no_hooks() -> str | None:
    try:
        with own_hooks():
            return None
    except RuntimeError:
        return "saved-tensor hooks are disabled"


class _Graph:
    """The kernel's own autograd graph, without its saved tensors.

    `_Forward` saves those, so that they are freed, checkpointed and offloaded like any others.
    """

    def __init__(self, ways: Ways, operands: Sequence[Tensor]) -> None:
        saved: list[Tensor] = []

        def pack(tensor: Tensor) -> int:
            saved.append(tensor.detach())
            return len(saved) - 1

        with torch.enable_grad(), saved_tensors_hooks(pack, saved.__getitem__):
            inputs = _aliases(operands)
            outputs = ways.launch(lambda: ways.kernel(*inputs))
            self._inputs = [get_gradient_edge(t) if t.requires_grad else None for t in inputs]
            self._outputs = [get_gradient_edge(t) for t in outputs]
        # Copies, as the kernel has saved its results, and the caller may write to them.
        self.results = tuple(t.detach().clone() for t in outputs)
        self.saved, self.ways, self.lock = saved, ways, RLock()

    def gradients(self, saved: Sequence[Tensor], incoming: Gradients, wanted: Sequence[bool]) -> Gradients:
        with self.lock:
            try:
                self.saved[:] = saved
                return self.ways.launch(lambda: _grad(self._outputs, self._inputs, incoming, wanted, True))  # type: ignore[no-any-return]
            finally:
                self.saved.clear()


class _Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor, ...]:
        *operands, ways = args
        graph = ctx.graph = _Graph(ways, operands)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*operands, *graph.saved)
        graph.saved.clear()
        results, graph.results = graph.results, ()
        return results

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        count, saved, ways = len(ctx.needs_input_grad) - 1, ctx.saved_tensors, ctx.graph.ways
        operands, wanted = saved[:count], requested_of(ctx, count)
        with without_autocast(operands[0].device):
            reason = "a backward pass ran under a transform" if torch_private.transformed() else why_traced()
            if reason is None:
                try:
                    first = partial(ctx.graph.gradients, saved[count:])
                    return *_Backward.apply(*operands, *incoming, (ways, first, wanted)), None
                except RuntimeError as error:
                    if classify(error, operands[0].device) is None:
                        raise
                    reason = f"the kernel refused a backward pass ({first_sentence(error)})"
            ways.note(reason)
            create_graph = torch.is_grad_enabled()
            with torch.enable_grad():
                inputs = _aliases(operands)
                return *_grad(ways.loop(*inputs), inputs, incoming, wanted, create_graph, create_graph), None


class _Backward(torch.autograd.Function):
    """The operands' gradients, from the operands and the results' gradients."""

    @staticmethod
    def forward(ctx: Any, *args: Any) -> tuple[Tensor | None, ...]:
        *tensors, (ctx.ways, first, ctx.wanted) = args
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        ctx.looped = None
        # Detached, as cuDNN's weight gradients are views of one buffer, which nobody could write to.
        return tuple(g if g is None else g.detach() for g in first(tensors[len(ctx.wanted) :], ctx.wanted))

    @staticmethod
    def backward(ctx: Any, *incoming: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, count, create_graph = ctx.saved_tensors, len(ctx.wanted), torch.is_grad_enabled()
        ctx.ways.note(HIGHER_ORDER)
        # Many Hessian products over a retained graph share one loop. A new graph needs one of its own.
        shared = not (create_graph or torch_private.transformed() or why_traced())
        retain = shared and torch_private.graph_is_retained()
        with without_autocast(tensors[0].device), torch.enable_grad():
            if shared and ctx.looped:
                inputs, gradients = ctx.looped
            else:
                inputs = _aliases(tensors)
                results = ctx.ways.loop(*inputs[:count])
                gradients = _grad(results, inputs[:count], inputs[count:], ctx.wanted, True, True)
            ctx.looped = (inputs, gradients) if retain else None
            wanted = _requested(ctx, tensors)
            return *_grad(gradients, inputs, incoming, wanted, retain or create_graph, create_graph), None


def _requested(ctx: Any, tensors: Gradients) -> list[bool]:
    """`requested_of`, where any argument may be None, and so have no edge."""
    nodes = (node for node, _ in ctx.next_functions)
    edges = [None if t is None else next(nodes) for t in tensors]
    return [node is not None and torch_private.gradient_requested(node) for node in edges]


def _aliases(tensors: Gradients) -> list[Any]:
    """Views, at which an inner backward pass stops. It then fires none of the tensors' own hooks."""
    return [t if t is None else t.view_as(t) for t in tensors]


def _grad(
    outputs: Sequence[Any],
    inputs: Sequence[Any],
    incoming: Gradients,
    wanted: Sequence[bool],
    retain_graph: bool,
    create_graph: bool = False,
) -> Gradients:
    """`autograd.grad`, with None for each input that is not wanted. Outputs and gradients may be None."""
    pairs = [
        (output, g)
        for output, g in zip(outputs, incoming, strict=True)
        if output is not None and g is not None and getattr(output, "requires_grad", True)
    ]
    chosen = list(compress(inputs, wanted))
    if not (pairs and chosen):
        return [None] * len(inputs)
    ends, gradients = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(ends, chosen, gradients, retain_graph, create_graph, allow_unused=True))
    return [next(found) if is_wanted else None for is_wanted in wanted]
