"""Update rules: what turns a task's gradients into the directions of an inner step.

They follow Optax's contract, as a user's own do, and can be differentiated.
The inner loop chains those that it needs: `Proximal`, `Clip`, `Precondition`, and last `Descent`,
which is `torch.optim`'s SGD, Adam or AdamW.
"""

import math
from dataclasses import dataclass
from math import prod
from typing import Annotated, Any, NamedTuple, Protocol

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.weights import Tensors, widened
from maml.ops.context import without_autocast
from maml.validation import Fraction, NonNegative, Positive, check_fields

INNER_OPTIMIZERS = ("sgd", "adam", "adamw")


class UpdateRule(Protocol):
    """Works on dicts by parameter name. A weight that the loss did not use is missing from `grads`."""

    def init(self, params: Tensors) -> Any:
        """The state before the first step: any tree of tensors."""

    def update(self, grads: Tensors, state: Any, params: Tensors) -> tuple[Tensors, Any]:
        """The directions and the next state. A step is `params - lr * directions`."""


@dataclass(frozen=True)
class Chain:
    """Each rule takes the directions of the one before for its gradients. With no rule, it is plain SGD."""

    rules: tuple[UpdateRule, ...]

    def init(self, params: Tensors) -> list[Any]:
        return [rule.init(params) for rule in self.rules]

    def update(self, grads: Tensors, state: list[Any], params: Tensors) -> tuple[Tensors, list[Any]]:
        if self.rules:
            grads = {name: g.to_dense() for name, g in grads.items()}
        state = list(state)
        for place, rule in enumerate(self.rules):
            grads, state[place] = rule.update(grads, state[place], params)
        return grads, state


@dataclass(frozen=True)
class Proximal:
    """Adds the gradient of `strength` / 2 times the squared distance from the initial weights, its state."""

    strength: float

    def init(self, params: Tensors) -> Tensors:
        return params

    def update(self, grads: Tensors, state: Tensors, params: Tensors) -> tuple[Tensors, Tensors]:
        pulls = {name: weight - state[name] for name, weight in params.items()}
        directions = {
            name: grads[name].add(pull, alpha=self.strength) if name in grads else pull * self.strength
            for name, pull in pulls.items()
        }
        return directions, state


@dataclass(frozen=True)
class Clip:
    """Clips each task's gradient on its own. The first `task_axes` axes of a gradient count tasks."""

    norm: float | None
    value: float | None
    task_axes: int

    def init(self, params: Tensors) -> None:
        return None

    def update(self, grads: Tensors, state: None, params: Tensors) -> tuple[Tensors, None]:
        if self.norm is not None and grads:
            squares = [g.square().reshape(*g.shape[: self.task_axes], -1).sum(-1) for g in grads.values()]
            factor = (self.norm / (_root(sum(squares[1:], squares[0])) + 1e-6)).clamp(max=1)
            grads = {
                name: g * factor.reshape(factor.shape + (1,) * (g.ndim - self.task_axes)).to(g)
                for name, g in grads.items()
            }
        if self.value is not None:
            grads = {name: g.clamp(-self.value, self.value) for name, g in grads.items()}
        return grads, None


@dataclass(frozen=True)
class Precondition:
    """Meta-Curvature (Park and Oliva 2019): multiplies each axis of a gradient by a learnt factor."""

    factors: dict[str, list[Tensor]]
    task_axes: int

    def init(self, params: Tensors) -> None:
        return None

    def update(self, grads: Tensors, state: None, params: Tensors) -> tuple[Tensors, None]:
        return {name: self._multiply(g, self.factors[name]) for name, g in grads.items()}, None

    def _multiply(self, gradient: Tensor, factors: list[Tensor]) -> Tensor:
        factors = [widened(factor) for factor in factors]
        if len(factors) == 1:
            return gradient * factors[0]
        # The weights keep their precision under autocast, so their update does too.
        with without_autocast(gradient.device):
            result = gradient.reshape(*gradient.shape[: self.task_axes], *(len(factor) for factor in factors))
            for axis, factor in enumerate(factors, self.task_axes):
                last = result.movedim(axis, -1)
                result = (last * factor if factor.ndim == 1 else last @ factor.mT).movedim(-1, axis)
        return result.reshape(gradient.shape)


# A longer axis, such as a vocabulary, gets a diagonal.
_LONGEST_DENSE = 1024


def identity_factors(parameter: Tensor) -> list[Tensor]:
    """`Precondition`'s factors that change nothing: for the output axis, the input axis and the kernel."""
    if parameter.ndim < 2:
        return [torch.ones_like(parameter)]
    sizes = [*parameter.shape[:2], *([prod(parameter.shape[2:])] if parameter.ndim > 2 else [])]
    return [
        parameter.new_ones(size) if size > _LONGEST_DENSE else parameter.new_ones(size).diag()
        for size in sizes
    ]


class Moments(NamedTuple):
    """One weight's running means of its gradient, and the number of steps that gave it a gradient."""

    mean: Tensor | None = None
    mean_square: Tensor | None = None
    steps: int = 0


@dataclass(frozen=True)
class Descent:
    """The weight decay and the moments of an `InnerOptimizer`."""

    settings: "InnerOptimizer"

    def is_needed(self) -> bool:
        return (
            self.settings.name != "sgd" or _acts(self.settings.momentum) or _acts(self.settings.weight_decay)
        )

    def init(self, params: Tensors) -> dict[str, Moments]:
        return dict.fromkeys(params, Moments())

    def update(
        self, grads: Tensors, state: dict[str, Moments], params: Tensors
    ) -> tuple[Tensors, dict[str, Moments]]:
        directions, state = {}, dict(state)
        for name, gradient in grads.items():
            directions[name], state[name] = self._direction(gradient, state[name], params[name])
        return directions, state

    def _direction(self, gradient: Tensor, moments: Moments, weight: Tensor) -> tuple[Tensor, Moments]:
        name, decay, (beta1, beta2) = self.settings.name, self.settings.weight_decay, self.settings.betas
        mean, square, steps = moments.mean, moments.mean_square, moments.steps + 1
        if _acts(decay) and name != "adamw":
            gradient = _add(gradient, weight, decay)
        if name == "sgd":
            if mean is not None:
                gradient = _add(gradient, mean, self.settings.momentum)
            return gradient, Moments(gradient if _acts(self.settings.momentum) else None, None, steps)
        mean, square = _blend(mean, gradient, beta1), _blend(square, gradient.square(), beta2)
        step = mean / (1 - beta1**steps) / (_root(square) / math.sqrt(1 - beta2**steps) + self.settings.eps)
        if _acts(decay) and name == "adamw":
            step = _add(step, weight, decay)
        return step, Moments(mean, square, steps)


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
        if _acts(self.momentum) and self.name != "sgd":
            raise UserError(f"The inner optimiser {self.name} has no momentum. Set its first beta.")

    def init(self, params: Tensors) -> Any:
        """Give the state before the first step. A rule of your own may build on this and `update`.

        Args:
            params: One task's weights, by name.

        Returns:
            The state to pass to `update`.
        """
        return Descent(self).init(params)

    def update(self, grads: Tensors, state: Any, params: Tensors) -> tuple[Tensors, Any]:
        """Turn one task's gradients into the directions of a step, which is `params - lr * directions`.

        Args:
            grads, params: The task's gradients and weights, by name.
            state: What `init` or the last `update` returned.

        Returns:
            The directions by name, and the next state.
        """
        return Descent(self).update(self.clip(grads, 0), state, params)

    # These three take a step piece by piece, with all state in one flat dict.

    def clip(self, gradients: Tensors, task_axes: int) -> Tensors:
        """Apply `clip_norm` and `clip_value`.

        Args:
            gradients: Gradients by name.
            task_axes: 1 if they have tasks along their first axis, and 0 for a single task.

        Returns:
            The clipped gradients by name.
        """
        return Clip(self.clip_norm, self.clip_value, task_axes).update(gradients, None, {})[0]

    def skip(self, name: str, state: Tensors, index: int) -> None:
        """Note that a weight has no gradient in a step, since Adam counts each weight's own steps.

        Args:
            name, state, index: As for `direction`.
        """
        if self.name != "sgd":
            state[f"{name} skipped{index}"] = state[name].new_empty(0)

    def direction(self, name: str, gradient: Tensor, state: Tensors, index: int) -> Tensor:
        """Give one weight's part of a step. `update` does this for all weights at once.

        Args:
            name: The weight's name.
            gradient: Its gradient, after `clip`.
            state: A dict that holds the weight under `name`. Its moments are written there too.
            index: The number of the step, from 0.

        Returns:
            What the step subtracts from the weight at a rate of 1.
        """
        keys = f"{name} mean", f"{name} mean square"
        steps = sum(f"{name} skipped{earlier}" not in state for earlier in range(index))
        moments = Moments(state.get(keys[0]), state.get(keys[1]), steps)
        direction, moments = Descent(self)._direction(gradient, moments, state[name])
        state |= {key: value for key, value in zip(keys, moments[:2], strict=True) if value is not None}
        return direction


def _acts(factor: float | Tensor) -> bool:
    """A tensor has a gradient even where it is 0."""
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
