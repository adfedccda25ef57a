"""The policy's `Call` for attention's second derivative."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from maml.kernels.comparison import random_like
from maml.kernels.kernel import Kernel
from maml.kernels.shape import AttentionShape
from maml.ops.attention import closed_form
from maml.torch_private import as_one_step, untraced


class AttentionCall(NamedTuple):
    shape: AttentionShape
    operands: tuple[Any, ...]

    def obstacle(self, kernel: Kernel) -> str | None:
        with untraced():
            return None if kernel.obstacle is None else kernel.obstacle(*self.operands)

    def run(self, kernel: Kernel) -> Any:
        if kernel.run is None:
            return as_one_step(closed_form.second, self.shape, *self.operands)
        return as_one_step(kernel.run, self.shape, "second", *self.operands)

    def trial(self, kernel: Kernel) -> Tensor:
        """The gradient of `g`, in which the fewest terms cancel."""
        return self.run(kernel)[3]  # type: ignore[no-any-return]

    def results(self, kernel: Kernel) -> list[Tensor]:
        """The gradients for this mask and random operands of these layouts, as the real ones may be zeros."""
        generator = torch.Generator(self.shape.device).manual_seed(0)
        mask, others = self.operands[3], (*self.operands[:3], *self.operands[4:])
        drawn: list[Any] = [t if t is None else random_like(t, generator) for t in others]
        q, k, v, out, lse, g, dq = drawn[:7]
        for tensor, value in zip((out, lse), closed_form.forward(self.shape, q, k, v, mask), strict=True):
            tensor.copy_(value)
        dq.copy_(closed_form.gradient(self.shape, q, k, v, mask, out, g)[0])
        return list(AttentionCall(self.shape, (q, k, v, mask, *drawn[3:])).run(kernel))

    def exact(self, index: tuple[int, ...]) -> tuple[float, float]:
        wide = (t.double() if t is not None and t.is_floating_point() else t for t in self.operands)
        return float(closed_form.second(self.shape, *wide)[3][index]), 0.0
