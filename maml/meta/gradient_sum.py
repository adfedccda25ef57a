"""Add up a gradient over batches of tasks, and hand it to `.grad` once, at the end.

Until then nothing of the caller's has changed, so a batch can fail and be run again.
"""

from typing import Any

import torch
from torch import Tensor

from maml.functional.trees import map_tensors


class GradientSum:
    def __init__(self) -> None:
        self._originals: dict[Tensor, Tensor] = {}
        self._sums: dict[Tensor, Tensor] = {}

    def detach(self, tree: Any) -> Any:
        """`tree` with stand-ins for the tensors that require grad, whose own graphs are walked once."""
        return map_tensors(self._stand_in, tree)

    def _stand_in(self, tensor: Tensor) -> Tensor:
        if not tensor.requires_grad:
            return tensor
        leaf = tensor.detach().requires_grad_()
        self._originals[leaf] = tensor
        return leaf

    def add(self, loss: Tensor) -> None:
        leaves = _leaves(loss)
        if not leaves:
            return
        # Other leaves come in through a closure, perhaps with a graph that the next batch needs too.
        closed_over = any(leaf not in self._originals for leaf in leaves)
        gradients = torch.autograd.grad(loss, leaves, retain_graph=closed_over, allow_unused=True)
        self._sums |= {
            leaf: self._sums[leaf] + gradient if leaf in self._sums else gradient
            for leaf, gradient in zip(leaves, gradients, strict=True)
            if gradient is not None
        }

    def deliver(self, parameters: list[Tensor]) -> None:
        """Like `backward()`. Those of the stand-ins `parameters` that were not used get zeros."""
        sums = {leaf: torch.zeros_like(leaf) for leaf in parameters if leaf not in self._sums} | self._sums
        ours = [leaf for leaf in sums if leaf in self._originals]
        # The caller's own graphs first: they can fail (already freed, say), and writing to a leaf cannot.
        for is_leaf in (False, True):
            part = [leaf for leaf in ours if self._originals[leaf].is_leaf == is_leaf]
            torch.autograd.backward([self._originals[leaf] for leaf in part], [sums[leaf] for leaf in part])
        # `autograd.grad` has run these leaves' hooks already.
        for leaf in sums.keys() - self._originals.keys():
            leaf.grad = (torch.zeros_like(leaf) if leaf.grad is None else leaf.grad).add_(sums[leaf])


def _leaves(loss: Tensor) -> list[Tensor]:
    """Every tensor whose `.grad` `loss.backward()` would reach."""
    leaves, seen = [], {None, loss.grad_fn}
    stack: list[Any] = [] if loss.grad_fn is None else [loss.grad_fn]
    while stack:
        node = stack.pop()
        edges = node.next_functions
        if not edges and hasattr(node, "variable"):
            leaves.append(node.variable)
        for child, _ in edges:
            if child not in seen:
                seen.add(child)
                stack.append(child)
    return leaves
