"""PyTorch's fused optimisers in ordinary operators, as Inductor cannot take them with a tensor for a rate.

The private operators are only recognised by name. The result is compared with the eager call before use.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml.torch_private import facts_of


def written_out(operator: Any) -> Any:
    """The function that Inductor compiles in place of `operator`. For most operators, that is `operator`."""
    if operator.__name__ == "_foreach_norm.Scalar":  # Gradient clipping's, which Inductor's C++ cannot call.
        return _norms
    rule = _RULES.get(facts_of(operator).name)
    if rule is None:
        return operator

    def step(*lists: list[Tensor], **settings: Any) -> None:
        if settings.get("amsgrad") or settings["maximize"] or settings.get("grad_scale") is not None:
            return operator(*lists, **settings)  # type: ignore[no-any-return]
        failed = settings.get("found_inf")
        for place in range(len(lists[0])):
            for tensor, value in rule(*(part[place] if part else None for part in lists), **settings):
                tensor.copy_(value if failed is None else torch.where(failed == 1, tensor, value))

    return step


def _norms(tensors: list[Tensor], ord: float = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [torch.linalg.vector_norm(tensor, ord, dtype=dtype) for tensor in tensors]


def _adam(
    weight: Tensor,
    gradient: Tensor,
    mean: Tensor,
    square: Tensor,
    largest: None,
    steps: Tensor,
    *,
    decoupled: bool,
    **settings: Any,
) -> list[tuple[Tensor, Tensor]]:
    """Each tensor that changes, with its new value. `steps` counts this step already."""
    lr, decay, beta1, beta2 = (settings[name] for name in ("lr", "weight_decay", "beta1", "beta2"))
    start = weight * (1 - lr * decay) if decay and decoupled else weight
    gradient = gradient + decay * weight if decay and not decoupled else gradient
    new_mean, new_square = mean.lerp(gradient, 1 - beta1), square.lerp(gradient * gradient, 1 - beta2)
    size = (lr / (1 - beta1 ** steps.double())).to(weight.dtype)
    scale = (1 - beta2 ** steps.double()).rsqrt().to(weight.dtype)
    moved = start - size * new_mean / (new_square.sqrt() * scale + settings["eps"])
    return [(weight, moved), (mean, new_mean), (square, new_square)]


def _sgd(
    weight: Tensor, gradient: Tensor, mean: Tensor | None, **settings: Any
) -> list[tuple[Tensor, Tensor]]:
    lr, decay, momentum = (settings[name] for name in ("lr", "weight_decay", "momentum"))
    gradient = gradient + decay * weight if decay else gradient
    if mean is None:
        return [(weight, weight - lr * gradient)]
    new_mean = (
        gradient if settings["is_first_step"] else momentum * mean + (1 - settings["dampening"]) * gradient
    )
    direction = gradient + momentum * new_mean if settings["nesterov"] else new_mean
    return [(weight, weight - lr * direction), (mean, new_mean)]


_RULES: dict[str, Any] = {
    "aten::_fused_adam_": partial(_adam, decoupled=False),
    "aten::_fused_adamw_": partial(_adam, decoupled=True),
    "aten::_fused_sgd_": _sgd,
}
