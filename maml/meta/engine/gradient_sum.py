"""Add up a gradient over batches of tasks, and hand it to `.grad` once, at the end.

Until then nothing of the caller's has changed, so a batch can fail and be run again.
"""

from typing import Any

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.profiling import phase
from maml.functional.weights import Tensors, widened
from maml.meta.engine.data_parallel import DataParallel
from maml.torch_private import backward_from, gradients_of, nodes_behind, unintercepted


class GradientSum:
    def __init__(self) -> None:
        self._originals: dict[Tensor, Tensor] = {}
        self.sums: dict[Tensor, Tensor] = {}

    def leaf_for(self, tensor: Tensor) -> Tensor:
        """A detached leaf to use in place of a caller's tensor. `backward` passes its gradient on, once."""
        if not tensor.requires_grad:
            return tensor
        leaf = tensor.detach().requires_grad_()
        self._originals[leaf] = tensor
        return leaf

    def add(self, outputs: Tensors, gradients: Tensors, inputs: Tensors) -> Tensors:
        """Backpropagate `gradients` from `outputs` into the sum. Those of `inputs` are returned instead."""
        names = [name for name in gradients if outputs[name].requires_grad]
        leaves = _leaves([outputs[name] for name in names])
        if not leaves:
            return {}
        ours = set(inputs.values())
        # Other leaves come in through a closure, perhaps with a graph that the next batch needs too.
        closed_over = any(leaf not in self._originals and leaf not in ours for leaf in leaves)
        with phase("outer backward"):
            ends, seeds = [outputs[name] for name in names], [gradients[name] for name in names]
            results = gradients_of(ends, leaves, seeds, closed_over, False)
        reached = {leaf: result for leaf, result in zip(leaves, results, strict=True) if result is not None}
        for leaf, result in reached.items():
            if leaf not in ours:
                self.sums[leaf] = widened(self.sums[leaf]) + result if leaf in self.sums else result
        return {name: reached[leaf] for name, leaf in inputs.items() if leaf in reached}

    @staticmethod
    def reaches_beyond(outputs: Tensors, inputs: Tensors) -> bool:
        """Whether `outputs` depend on any leaf besides `inputs`, so that `add` would add something."""
        return bool(set(_leaves(list(outputs.values()))) - set(inputs.values()))

    def of(self, tensor: Tensor) -> Tensor:
        """The sum so far for one of the caller's tensors."""
        parts = (part for leaf, part in self.sums.items() if self._originals.get(leaf, leaf) is tensor)
        return sum((part.to_dense() for part in parts), torch.zeros_like(tensor)).to(tensor.dtype)

    def average(self, leaves: list[Tensor], processes: DataParallel) -> None:
        sums = self._with_zeros(leaves)
        self.sums.update(zip(leaves, processes.averaged([sums[leaf] for leaf in leaves]), strict=True))

    def backward(self, parameters: list[Tensor], processes: DataParallel) -> None:
        """Add the sums to the caller's `.grad`. Those of `parameters` that were not used get zeros."""
        sums = self._with_zeros(parameters)
        ours = [(self._originals[leaf], total) for leaf, total in sums.items() if leaf in self._originals]
        with unintercepted():
            leaves = [(tensor, total) for tensor, total in ours if tensor.is_leaf]
            others = [(tensor, total) for tensor, total in ours if not tensor.is_leaf]
        # The caller's own graphs first: they can fail (already freed, say), which cannot be undone.
        _backward(others)
        # `autograd.grad` has run these leaves' hooks already.
        for leaf in sums.keys() - self._originals.keys():
            leaf.grad = (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).add_(sums[leaf])
        wrapped = processes.wrapped_parameters()
        with unintercepted():
            empty = [tensor for tensor, _ in leaves if tensor.grad is None]
        try:
            _backward([(wrapped.get(tensor, tensor), total) for tensor, total in leaves])
        except torch.OutOfMemoryError:  # A first .grad is a copy. Adding to one takes no memory.
            for tensor in empty:
                tensor.grad = None
            raise

    def attach_to(self, loss: Tensor, parameters: list[Tensor], processes: DataParallel) -> Tensor:
        """`loss` with a graph, whose backward pass does what `backward` would."""
        sums, wrapped = self._with_zeros(parameters), processes.wrapped_parameters()
        tensors = (self._originals.get(leaf, leaf) for leaf in sums)
        inputs = (wrapped.get(tensor, tensor) for tensor in tensors)
        return _KnownGradient.apply(loss, list(sums.values()), *inputs)  # type: ignore[no-any-return]

    def _with_zeros(self, parameters: list[Tensor]) -> dict[Tensor, Tensor]:
        with unintercepted():
            sums = {leaf: total.to(leaf.dtype) for leaf, total in self.sums.items()}
        return {leaf: torch.zeros_like(leaf) for leaf in parameters if leaf not in sums} | sums


class _KnownGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.save_for_backward(*gradients)  # Saved this way, a backward pass frees them.
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UserError(
                "learner.loss has a gradient but no higher derivative, so it cannot take create_graph=True. "
                "maml.adapt keeps the whole graph."
            )
        return None, None, *(gradient * scale.to(gradient.device) for gradient in ctx.saved_tensors)


def _backward(pairs: list[tuple[Tensor, Tensor]]) -> None:
    if pairs:
        backward_from([tensor for tensor, _ in pairs], [gradient for _, gradient in pairs])


def _leaves(outputs: list[Tensor]) -> list[Tensor]:
    """Every tensor whose `.grad` a backward pass from `outputs` would reach."""
    ends = [n.variable for n in nodes_behind(outputs) if hasattr(n, "variable") and not n.next_functions]
    leaves = dict.fromkeys([output for output in outputs if output.is_leaf] + ends)
    # A force field may unmark its input once it has the forces.
    return [leaf for leaf in leaves if leaf.requires_grad]
