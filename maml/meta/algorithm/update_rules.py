"""Update rules: what turns a task's gradients into the directions of an inner step.

The inner loop applies those that it needs, in this order: `add_proximal`, `clip`, `precondition`, and
`apply_moments`, which is `torch.optim`'s SGD, Adam or AdamW. All can be differentiated. Where a function
takes `task_axes`, that many leading axes of each gradient count tasks.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.weights import Tensors, widened
from maml.ops.context import without_autocast
from maml.validation import Fraction, NonNegative, Positive, check_fields

INNER_OPTIMIZERS = ("sgd", "adam", "adamw")


class UpdateRule(Protocol):
    """An inner optimiser with Optax's interface, on one task's dicts by parameter name."""

    def init(self, params: Tensors) -> Any:
        """The state before the first step: any tree of tensors."""

    def update(self, grads: Tensors, state: Any, params: Tensors) -> tuple[Tensors, Any]:
        """The directions and the next state. A step is `params - lr * directions`."""


def add_proximal(grads: Tensors, params: Tensors, initial: Tensors, strength: float) -> Tensors:
    """Add the gradient of `strength` / 2 times the squared distance from the `initial` weights."""
    pulls = {name: weight - initial[name] for name, weight in params.items()}
    return {
        name: grads[name].add(pull, alpha=strength) if name in grads else pull * strength
        for name, pull in pulls.items()
    }


def clip(settings: "InnerOptimizer", grads: Tensors, task_axes: int) -> Tensors:
    """Apply `clip_norm` and then `clip_value`, to each task's gradient on its own."""
    if settings.clip_norm is not None and grads:
        squares = [g.square().reshape(*g.shape[:task_axes], -1).sum(-1) for g in grads.values()]
        factor = (settings.clip_norm / (_root(sum(squares[1:], squares[0])) + 1e-6)).clamp(max=1)
        grads = {
            name: g * factor.reshape(factor.shape + (1,) * (g.ndim - task_axes)).to(g)
            for name, g in grads.items()
        }
    if settings.clip_value is not None:
        grads = {name: g.clamp(-settings.clip_value, settings.clip_value) for name, g in grads.items()}
    return grads


def precondition(gradient: Tensor, factors: list[Tensor], task_axes: int) -> Tensor:
    """Meta-Curvature (Park and Oliva 2019): multiply each axis of a gradient by a learnt factor."""
    factors = [widened(factor) for factor in factors]
    if len(factors) == 1:
        return gradient * factors[0]
    # The weights keep their precision under autocast, so their update does too.
    with without_autocast(gradient.device):
        result = gradient.reshape(*gradient.shape[:task_axes], *(len(factor) for factor in factors))
        for axis, factor in enumerate(factors, task_axes):
            last = result.movedim(axis, -1)
            result = (last * factor if factor.ndim == 1 else last @ factor.mT).movedim(-1, axis)
    return result.reshape(gradient.shape)


# A longer axis, such as a vocabulary, gets a diagonal factor in place of a dense matrix.
_LONGEST_DENSE = 1024


def identity_factors(parameter: Tensor) -> list[Tensor]:
    """Identity factors for `precondition`: for the output axis, the input axis and the kernel."""
    if parameter.ndim < 2:
        return [torch.ones_like(parameter)]
    sizes = [*parameter.shape[:2], *([math.prod(parameter.shape[2:])] if parameter.ndim > 2 else [])]
    return [
        parameter.new_ones(size) if size > _LONGEST_DENSE else parameter.new_ones(size).diag()
        for size in sizes
    ]


class Moments(NamedTuple):
    """One weight's running means of its gradient, and the number of steps that gave it a gradient."""

    mean: Tensor | None = None
    mean_square: Tensor | None = None
    steps: int = 0


def is_plain_sgd(settings: "InnerOptimizer") -> bool:
    """Whether `apply_moments` would return the gradients as they are."""
    return settings.name == "sgd" and not (_is_active(settings.momentum) or _is_active(settings.weight_decay))


def apply_moments(
    settings: "InnerOptimizer", grads: Tensors, state: dict[str, Moments], params: Tensors
) -> tuple[Tensors, dict[str, Moments]]:
    """The directions after weight decay and momentum or Adam, and the next state."""
    decay, (beta1, beta2) = settings.weight_decay, settings.betas
    directions, state = {}, dict(state)
    for name, gradient in grads.items():
        mean, square, steps = state[name].mean, state[name].mean_square, state[name].steps + 1
        if _is_active(decay) and settings.name != "adamw":
            gradient = _add(gradient, params[name], decay)
        if settings.name == "sgd":
            step = gradient if mean is None else _add(gradient, mean, settings.momentum)
            mean = step if _is_active(settings.momentum) else None
        else:
            mean, square = _blend(mean, gradient, beta1), _blend(square, gradient.square(), beta2)
            step = mean / (1 - beta1**steps) / (_root(square) / math.sqrt(1 - beta2**steps) + settings.eps)
        if _is_active(decay) and settings.name == "adamw":
            step = _add(step, params[name], decay)
        directions[name], state[name] = step, Moments(mean, square, steps)
    return directions, state


@dataclass(frozen=True)
class InnerOptimizer:
    """Inner steps like those of `torch.optim.SGD`, `Adam` or `AdamW`, from a fresh state for each task.

    Pass it as `optimizer` to `maml.adapt`, `maml.meta_backward` or a `MetaLearner`, which give the rate.
    The steps can be differentiated. Adam's root has a derivative of 0 at 0, so a zero gradient gives no NaN.
    Each argument is also a read-only attribute.

    Args:
        name: "sgd", "adam" or "adamw".
        momentum: SGD's momentum. To learn it, pass a tensor of one element that requires grad. A tensor's
            range is not checked, so use something like `logit.sigmoid()`.
        betas, eps: As for `torch.optim.Adam`.
        weight_decay: It is 0 by default, also for AdamW. It can be learnt like `momentum`.
        clip_norm: A limit on the norm of one task's gradient in each step, as in `clip_grad_norm_`.
        clip_value: A limit on each entry after that, as in `clip_grad_value_`.

    Example:
        >>> import torch, maml
        >>> from torch.nn.functional import mse_loss
        >>> model = torch.nn.Linear(1, 1, bias=False)
        >>> _ = torch.nn.init.zeros_(model.weight)
        >>> x, y = torch.tensor([[1.0]]), torch.tensor([[1.0]])
        >>> for optimizer in maml.InnerOptimizer(), maml.InnerOptimizer(momentum=0.5):
        ...     print(maml.adapt(model, mse_loss, (x, y), steps=2, lr=0.25, optimizer=optimizer)(x).item())
        0.75
        1.0
    """

    name: Annotated[str, INNER_OPTIMIZERS] = "sgd"
    momentum: Fraction | Tensor = 0.0
    betas: tuple[Fraction, Fraction] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative | Tensor = 0.0
    clip_norm: Positive | None = None
    clip_value: Positive | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.betas, tuple | list) or len(self.betas) != 2:
            raise UserError(f"The inner optimiser's betas must be two numbers, not {self.betas!r}.")
        object.__setattr__(self, "betas", tuple(self.betas))
        check_fields(self, "The inner optimiser's ")
        for key in ("momentum", "weight_decay"):
            if isinstance(value := getattr(self, key), Tensor) and value.numel() != 1:
                raise UserError(f"The inner optimiser's {key} must be one number, not {tuple(value.shape)}.")
        if _is_active(self.momentum) and self.name != "sgd":
            raise UserError(f"The inner optimiser {self.name} has no momentum. Set its first beta.")

    def init(self, params: Tensors) -> Any:
        """Give the state before the first step. A rule of your own may build on this and `update`.

        Args:
            params: One task's weights, by name.

        Returns:
            The state to pass to `update`.
        """
        return dict.fromkeys(params, Moments())

    def update(self, grads: Tensors, state: Any, params: Tensors) -> tuple[Tensors, Any]:
        """Turn one task's gradients into the directions of a step, which is `params - lr * directions`.

        Args:
            grads, params: The task's gradients and weights, by name.
            state: What `init` or the last `update` returned.

        Returns:
            The directions by name, and the next state.
        """
        return apply_moments(self, clip(self, grads, 0), state, params)


def _is_active(factor: float | Tensor) -> bool:
    """Whether a coefficient must be applied. A tensor always must, as it has a gradient even at 0."""
    return isinstance(factor, Tensor) or factor != 0


def _add(first: Tensor, second: Tensor, factor: float | Tensor) -> Tensor:
    if isinstance(factor, Tensor):
        return first + second * factor.reshape(()).to(second)
    return first.add(second, alpha=factor)


def _blend(mean: Tensor | None, value: Tensor, beta: float) -> Tensor:
    return value * (1 - beta) if mean is None else mean.lerp(value, 1 - beta)


def _root(square: Tensor) -> Tensor:
    """A square root with derivatives of zero at zero, where `sqrt` would turn the meta-gradient into NaN."""
    vanishes = square.detach() < torch.finfo(square.dtype).tiny
    return square.masked_fill(vanishes, 1).sqrt().masked_fill(vanishes, 0)
