"""What a pass moves outside the model's own buffers, for taking back a pass that does not count."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from maml.functional.objective import Objective
from maml.functional.random_state import RandomState
from maml.meta.problem import Problem


class SideEffects:
    """PyTorch's random streams, and the buffers of losses that are modules, as they are now."""

    def __init__(self, problem: Problem) -> None:
        self.random = RandomState.of(problem.parameters.values())
        self._buffers = [
            (module, name, buffer, buffer.detach().clone())
            for module in _modules((problem.loss_fn, problem.query_loss_fn))
            for name, buffer in module.named_buffers(recurse=False)
            if buffer.layout == torch.strided and not buffer.is_meta
        ]

    def undo(self) -> None:
        self.random.restore()
        for module, name, buffer, value in self._buffers:
            if getattr(module, name) is not buffer:
                setattr(module, name, buffer)
            _put_back(buffer, value)


def _modules(losses: Iterable[Any]) -> list[nn.Module]:
    functions = (loss.fn if isinstance(loss, Objective) else loss for loss in losses)
    owners = (getattr(function, "__self__", function) for function in functions)
    found = (module for owner in owners if isinstance(owner, nn.Module) for module in owner.modules())
    return list({id(module): module for module in found}.values())


def _put_back(buffer: Tensor, value: Tensor) -> None:
    # A needless write would spoil any graph of the caller's that has saved this buffer.
    if not torch.equal(buffer, value):
        buffer.detach().copy_(value)
