"""Hold autograd's Hessian-vector product against finite differences of the gradient.

A difference is spoilt by rounding if its step is short, and by a kink (ReLU, pooling) if the step
crosses one. Neither can make it agree with a wrong product, nor with a difference over another step.
So the product is right if any difference agrees with it, and wrong if two agree with each other instead.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.diagnosis.checking.float64 import Widening, run_repeatably
from maml.errors import one_line
from maml.functional.weights import Rebindable
from maml.observing import observing
from maml.ops.distances.non_smooth import AT_ZERO
from maml.policy.audit import explained
from maml.policy.policy import Policy

Status = Literal["ok", "wrong", "raises", "inconclusive"]

_TOLERANCE = 1e-5
# Relative to each tensor's size, the likeliest to settle the matter first.
_STEPS = (1e-7, 1e-8, 1e-9, 1e-6, 1e-10, 1e-5)
_ROUNDING = 10 * torch.finfo(torch.float64).eps
# A tensor is held to its own share of the product, so that large ones do not hide it, down to this share.
_SMALLEST_SHARE = 1e-3
# Two differences agree if they are this many times nearer to each other than to autograd.
_CONSENSUS = 20
_JITTER = 1e-3
_JITTER_OF_ZERO = 1e-2
_ATTEMPTS = 2
_NEARLY = 0.99
_HERE = "at these very weights"
_NOT_FINITE = "the loss is finite, but a derivative is not"


@dataclass(frozen=True)
class Verdict:
    """What became of the second derivative on one side of a check.

    Attributes:
        status: "ok", "wrong", "raises", or "inconclusive" where finite differences cannot tell.
        error: The largest relative error in any tensor, beyond rounding. None if none was measured.
        message: The reason, unless the status is "ok".
        layers: The innermost layers at fault, named as in `named_modules()`, or "the model" or "the loss".
    """

    status: Status
    error: float | None = None
    message: str = ""
    layers: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether the status is "ok"."""
        return self.status == "ok"


@dataclass(frozen=True)
class Subject:
    """A scalar function of a module's trainable parameters and of some further inputs."""

    module: Rebindable
    inputs: list[Tensor]
    function: Callable[[list[Tensor]], Tensor]

    def derivatives(
        self, point: list[Tensor], direction: list[Tensor] | None = None
    ) -> tuple[Tensor, list[Tensor], list[Tensor]]:
        """The value, the gradient, and the Hessian's product with `direction` if there is one."""
        leaves = [tensor.clone().requires_grad_() for tensor in point]
        weights = dict(zip(self.module.trainable, leaves, strict=False))

        def differentiate() -> tuple[Tensor, list[Tensor], list[Tensor]]:
            with Widening():
                # Copies, as a layer may work in place.
                value = self.function([leaf.clone() for leaf in leaves[len(weights) :]])
            gradient = _gradient(value, leaves, create_graph=direction is not None)
            product = [] if direction is None else _gradient(_dot(gradient, direction), leaves)
            return value.detach(), [g.detach() for g in gradient], product

        return run_repeatably(self.module, weights, differentiate)

    def given(self) -> list[Tensor]:
        return [*map(Tensor.detach, self.module.trainable.values()), *self.inputs]

    def fixed_entries(self) -> list[Tensor]:
        """For each tensor, where autograd's derivatives are by design not those of the function.

        Those are the embedding rows that get no gradient: padding and renormalised ones.
        """
        leaves = [tensor.clone().requires_grad_() for tensor in self.given()]
        weights = dict(zip(self.module.trainable, leaves, strict=False))
        masks = [torch.zeros_like(leaf, dtype=torch.bool) for leaf in leaves]

        def notice(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
            if rows := _fixed_rows(func, args, kwargs):
                table, fixed = rows
                sources = torch.autograd.grad(table, leaves, fixed, retain_graph=True, materialize_grads=True)
                for mask, source in zip(masks, sources, strict=True):
                    mask |= source.to_dense() != 0

        def look() -> None:
            with Widening(), observing(notice):
                self.function([leaf.clone() for leaf in leaves[len(weights) :]])

        run_repeatably(self.module, weights, look)
        return masks


def _fixed_rows(func: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Tensor, Tensor] | None:
    """If this call is an embedding with rows that get no gradient: its table, and ones in those rows."""
    padding, max_norm = None, None
    if func in (F.embedding, F.embedding_bag):  # These hand their settings over as keywords.
        table, padding, max_norm = args[1], kwargs.get("padding_idx"), kwargs.get("max_norm")
    elif func in (torch.embedding, torch.ops.aten.embedding, torch.ops.aten.embedding.default):
        given = dict(zip(("weight", "indices", "padding_idx"), args, strict=False)) | kwargs
        if given.get("padding_idx", -1) >= 0:
            table, padding = given["weight"], given["padding_idx"]
    if (padding is None and max_norm is None) or not (table.requires_grad and torch.is_grad_enabled()):
        return None
    fixed = torch.zeros_like(table)
    if padding is not None:
        fixed[padding] = 1
    if max_norm is not None:
        fixed[table.detach().norm(kwargs.get("norm_type", 2), dim=1) > _NEARLY * max_norm] = 1
    return table, fixed


def compare(subject: Subject) -> Verdict:
    for seed in range(_ATTEMPTS):
        try:
            point, direction = _probe(subject, torch.Generator().manual_seed(seed))
            verdict = _compare_at(subject, point, direction)
            if verdict.ok:
                return _fault_at_given_point(subject, direction) or verdict
        except Exception as error:
            return raised(error)
        if verdict.status != "inconclusive":
            break
    return verdict


def raised(error: Exception) -> Verdict:
    error = explained(error) or error
    return Verdict("raises", message=f"{type(error).__name__}: {one_line(error)}")


def _fault_at_given_point(subject: Subject, direction: list[Tensor]) -> Verdict | None:
    """A fault that the move off the given point hid, such as a norm's at a zero vector.

    A kink like ReLU's is none. It makes the differences on its two sides disagree, or grow as the step
    shrinks, while here all of them must agree with one another.
    """
    point, before = subject.given(), _norms_at_zero()
    value, gradient, product = subject.derivatives(point, direction)
    if names := ", ".join(sorted(_norms_at_zero() - before)):
        return Verdict("wrong", message=f"{_HERE}, in {names}: {AT_ZERO}")
    if not value.isfinite():
        return None
    if not all(tensor.isfinite().all() for tensor in gradient + product):
        return Verdict("wrong", message=f"{_HERE}, {_NOT_FINITE}")
    judge = _Judge(direction, gradient, product)
    estimates = []
    for step, estimate, _ in islice(_differences(subject, point, direction, value, gradient), 6):
        error, worst, gap = judge.compare(step, estimate)
        if error <= _TOLERANCE:
            return None
        estimates.append(estimate)
    if all(_CONSENSUS * judge.sizes(_minus(other, estimate))[worst] < gap for other in estimates):
        return Verdict("wrong", error, f"{_HERE}, {_off_by(error)}")
    return None


def _norms_at_zero() -> Counter[str]:
    notes = Policy.current().report().notes
    return Counter({note.subject: note.calls for note in notes if note.remark == AT_ZERO})


class _Judge:
    """Measures in units of each tensor's own steps, so that their errors can be compared."""

    def __init__(self, direction: list[Tensor], gradient: list[Tensor], product: list[Tensor]) -> None:
        self.units = torch.stack([_norm(d) / max(d.numel(), 1) ** 0.5 for d in direction])
        self.product, self.rounding = product, _ROUNDING * self.sizes(gradient).norm()

    def sizes(self, tensors: list[Tensor]) -> Tensor:
        return self.units * torch.stack([_norm(tensor) for tensor in tensors])

    def compare(self, step: float, estimate: list[Tensor]) -> tuple[float, int, Tensor]:
        """The largest relative error of the product, the tensor that has it, and the gap there."""
        scale = torch.maximum(self.sizes(self.product), self.sizes(estimate))
        gaps = self.sizes(_minus(estimate, self.product))
        excess = (gaps - self.rounding / step).clamp(min=0)
        errors = torch.where(excess == 0, 0, excess / (scale + _SMALLEST_SHARE * scale.norm()))
        worst = int(errors.argmax())
        return float(errors[worst]), worst, gaps[worst]


def _off_by(error: float) -> str:
    return f"off by {100 * error:.2g} %" if error < 0.1 else f"off by {100 * error:.0f} %"


def _compare_at(subject: Subject, point: list[Tensor], direction: list[Tensor]) -> Verdict:
    value, gradient, product = subject.derivatives(point, direction)
    if not value.isfinite():
        return Verdict("inconclusive", message="the loss is not finite")
    if not all(tensor.isfinite().all() for tensor in gradient + product):
        return Verdict("wrong", message=_NOT_FINITE)
    judge = _Judge(direction, gradient, product)
    earlier: list[tuple[float, list[Tensor]]] = []
    for step, estimate, slope in _differences(subject, point, direction, value, gradient):
        error, worst, gap = judge.compare(step, estimate)
        if error <= _TOLERANCE:
            return Verdict("ok", error)
        others = (other[worst] for other_step, other in earlier if other_step != step)
        if any(_CONSENSUS * judge.units[worst] * _norm(o - estimate[worst]) < gap for o in others):
            message = _off_by(error)
            allowed = 1e-3 * judge.sizes(gradient).norm() + _ROUNDING * _norm(value) / step
            if abs(slope - float(_dot(gradient, direction))) > allowed:
                message += (
                    "; the first derivative is off too, as after detach() or a straight-through estimator"
                )
            return Verdict("wrong", error, message)
        earlier.append((step, estimate))
    if not torch.isclose(subject.derivatives(point)[0], value, rtol=1e-12, atol=0):
        return Verdict("inconclusive", message="the loss does not repeat, even with the random state held")
    return Verdict(
        "inconclusive", message="finite differences over different steps disagree with one another"
    )


def off_the_kinks(weight: Tensor, noise: Tensor) -> Tensor:
    """`weight`, moved a little by `noise` from 0 to 1.

    Zero biases and blank images put ReLUs exactly on their kinks, and equal pixels do that to pooling.
    """
    return torch.where(weight == 0, _JITTER_OF_ZERO * noise, weight * (1 - _JITTER * noise))


def _probe(subject: Subject, generator: torch.Generator) -> tuple[list[Tensor], list[Tensor]]:
    """A point and a direction. The point is a little off the given one, which may lie on a kink."""

    def draw(distribution: Callable[..., Tensor], like: Tensor) -> Tensor:
        return distribution(like.shape, generator=generator, dtype=torch.float64, device="cpu").to(
            like.device
        )

    point, direction = [], []
    for parameter in map(Tensor.detach, subject.module.trainable.values()):
        moved = off_the_kinks(parameter, draw(torch.rand, parameter))
        point.append(moved)
        direction.append(draw(torch.randn, moved).to(moved) * _finite(moved).abs().mean())
    for tensor in subject.inputs:
        # Each entry keeps its sign and shrinks, so that a probability stays one, and a zero stays put.
        point.append(tensor * (1 - _JITTER * draw(torch.rand, tensor)))
        direction.append(draw(torch.randn, tensor) * _finite(tensor))
    return point, [d.masked_fill(at, 0) for d, at in zip(direction, subject.fixed_entries(), strict=True)]


def _differences(
    subject: Subject, point: list[Tensor], direction: list[Tensor], value: Tensor, gradient: list[Tensor]
) -> Iterator[tuple[float, list[Tensor], float]]:
    """Steps, each with its estimates of the product and of the value's slope.

    One-sided ones too, because a kink spoils only the side that it is on.
    """
    for step in _STEPS:
        (high, ahead, _), (low, behind, _) = (
            subject.derivatives([p + shift * d for p, d in zip(point, direction, strict=True)])
            for shift in (step, -step)
        )
        for upper, lower, rise, run in (
            (ahead, behind, high - low, 2 * step),
            (ahead, gradient, high - value, step),
            (gradient, behind, value - low, step),
        ):
            yield step, [change / run for change in _minus(upper, lower)], float(rise) / run


def _gradient(value: Tensor, leaves: list[Tensor], *, create_graph: bool = False) -> list[Tensor]:
    if not value.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    # The graph is retained because parts of it may be the caller's.
    gradients = torch.autograd.grad(
        value, leaves, create_graph=create_graph, retain_graph=True, materialize_grads=True
    )
    return [gradient.to_dense() for gradient in gradients]


def _dot(left: list[Tensor], right: list[Tensor]) -> Tensor:
    return torch.stack([(a * b.conj()).real.sum().cpu() for a, b in zip(left, right, strict=True)]).sum()


def _minus(left: list[Tensor], right: list[Tensor]) -> list[Tensor]:
    return [a - b for a, b in zip(left, right, strict=True)]


def _norm(tensor: Tensor) -> Tensor:
    return torch.linalg.vector_norm(tensor).cpu()


def _finite(tensor: Tensor) -> Tensor:
    return torch.where(tensor.isfinite(), tensor, 0)
