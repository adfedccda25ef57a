"""Hold one call's derivatives against finite differences, and its batched tasks against a loop."""

import itertools
import math
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.func import grad, jvp

import maml
from maml import torch_private
from maml.trees import tree_flatten

STEP = 1e-4
TOLERANCE = 2e-5
INNER_RATE = 1e-3


@dataclass
class Sample:
    """A call as a function of its tensors. Those that require a gradient are differentiated."""

    name: str
    function: Callable
    tensors: list[Tensor]
    # Picks the operands that stay constant, or that tasks share, so that an operator's samples try all.
    number: int = 0
    # If not, only the values of batched tasks are compared.
    differentiable: bool = True
    # An earlier sample is the same call, so only what depends on `number` is checked again.
    repeated: bool = False


class Unfit(Exception):
    """Finite differences say nothing at this sample."""


class Curve:
    """A scalar of the sample's results, as its operands move along fixed random directions."""

    def __init__(self, sample):
        self.sample, self.generator = sample, torch.Generator().manual_seed(sample.number)
        self.start = [t.detach() for t in sample.tensors]
        self.directions = {
            i: self._noise(t)
            for i, t in enumerate(sample.tensors)
            if t.requires_grad and t.numel() and t.dtype in (torch.float64, torch.complex128)
        }
        torch.default_generator.manual_seed(0)
        state = torch.get_rng_state()
        try:
            results = self._results([t.clone() for t in sample.tensors])
        except Exception as error:
            raise Unfit("stock PyTorch rejects it") from error
        self.random = not torch.equal(state, torch.get_rng_state())
        # Some operators also return constants, such as a norm's statistics.
        varying = [i for i, t in enumerate(results) if t.requires_grad] or range(len(results))
        self.kept = [i for i in varying if results[i].numel()]
        self.centres = [results[i].detach() for i in self.kept]
        if not self.directions or not self.centres:
            raise Unfit("no operand or no result in double precision")
        if not all(centre.isfinite().all() for centre in self.centres):
            raise Unfit("not finite")
        self.weights = [self._noise(c) / (c.abs().clamp(min=1) * c.numel() ** 0.25) for c in self.centres]

    def _noise(self, like):
        return torch.randn(like.shape, dtype=like.dtype, generator=self.generator)

    def _results(self, operands):
        torch.default_generator.manual_seed(0)
        leaves = tree_flatten(self.sample.function(*operands))[0]
        results = [t if t.layout == torch.strided else t.to_dense() for t in leaves if isinstance(t, Tensor)]
        parts = [torch.view_as_real(t.resolve_conj()) if t.is_complex() else t for t in results]
        return [t for t in parts if t.dtype == torch.float64]

    def score(self, operands):
        """Curved, so that a second derivative also tests how the first depends on the incoming gradient."""
        results = self._results(operands)
        changes = (
            w * (results[i] - c) for i, c, w in zip(self.kept, self.centres, self.weights, strict=True)
        )
        return sum(((change + 0.5).sin() - math.sin(0.5)).sum() for change in changes)

    def moved(self, distances):
        return [
            t + distances[i] * self.directions[i] if i in distances else t.clone()
            for i, t in enumerate(self.start)
        ]

    def along(self, moving):
        return lambda distance: self.score(self.moved(dict.fromkeys(moving, distance)))


def _at(value):
    return torch.tensor(value, dtype=torch.float64)


def _near(actual, expected, tolerance=TOLERANCE):
    scale = max(1.0, *map(abs, expected))
    return all(abs(a - e) <= tolerance * scale for a, e in zip(actual, expected, strict=True))


def differences(f):
    """The value and two derivatives, from stock PyTorch's values alone. Two step sizes must agree."""
    try:
        y = {k: f(_at(k * STEP)).item() for k in (-2, -1, 0, 1, 2)}
    except Exception as error:
        raise Unfit("on the edge of its domain") from error
    if not all(map(math.isfinite, y.values())):
        raise Unfit("on the edge of its domain")
    fine, coarse = (
        ((y[k] - y[-k]) / (2 * k * STEP), (y[k] - 2 * y[0] + y[-k]) / (k * STEP) ** 2) for k in (1, 2)
    )
    if not _near(coarse, fine):
        raise Unfit("not smooth")
    return [y[0], *((4 * a - b) / 3 for a, b in zip(fine, coarse, strict=True))]


def _slopes(y, leaves):
    if not y.requires_grad:
        return [torch.zeros_like(leaf) for leaf in leaves]
    return torch.autograd.grad(y, leaves, create_graph=True, materialize_grads=True)


def _reverse(f, order=2):
    t = _at(0.0).requires_grad_()
    found = [f(t)]
    for _ in range(order):
        found += _slopes(found[-1], [t])
    return found


def _forward(f):
    return lambda t: jvp(f, (t,), (_at(1.0),))[1]


# Each gives the last few of: the value, the first derivative and the second.
MODES = {
    "grad(grad)": _reverse,
    "jvp(grad)": lambda f: jvp(grad(f), (_at(0.0),), (_at(1.0),)),
    "grad(jvp)": lambda f: torch.func.grad_and_value(_forward(f))(_at(0.0))[::-1],
    "jvp(jvp)": lambda f: jvp(_forward(f), (_at(0.0),), (_at(1.0),)),
}


def _verdict(name, route, run, expected, tolerance=TOLERANCE):
    """A warning excuses a wrong number only if it has the operator's `name` in it."""
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        try:
            with maml.Policy(route, deterministic=True):
                actual = [value.item() for value in run()]
        except Exception as error:
            return "refused" if isinstance(error, maml.UserError) else "raised", str(error)[:300]
    said = " ".join(str(w.message) for w in seen if issubclass(w.category, maml.PolicyWarning))
    if _near(actual, expected[-len(actual) :], tolerance):
        return "right, one task at a time" if "not batched" in said else "right", said
    named = name and any(word.strip("_") in said for word in name.split(".")[-2:])
    return "warned" if named else "wrong", f"{actual} for {expected}"


def _derivatives(curve, moving, route):
    f, name = curve.along(moving), curve.sample.name
    try:
        expected = differences(f)
    except Unfit as reason:
        yield from ((mode, "unfit", str(reason)) for mode in MODES)
        return
    for mode, run in MODES.items():
        verdict, detail = _verdict(name, route, partial(run, f), expected)
        if (
            verdict in ("raised", "refused")
            and _verdict(name, "stock", partial(run, f), expected)[0] == "right"
        ):
            verdict = "broken"
        yield mode, verdict, detail


class _Tasks(nn.Module):
    """Each task has its own copy of the operands in `own`. The others are shared, and still get gradients."""

    def __init__(self, curve, own):
        super().__init__()
        self.curve, self.own = curve, own
        self.adapted = nn.Parameter(torch.zeros(len(own), dtype=torch.float64))
        self.shared = {i: _at(0.0).requires_grad_() for i in curve.directions if i not in own}
        # As many tasks as an axis is long, if that is few, so that a rule can mistake the one for the other.
        sizes = [size for t in curve.start for size in t.shape if 2 <= size <= 5] or [2]
        count = sizes[curve.sample.number % len(sizes)]
        self.offsets = torch.linspace(-1e-3, 2e-3, count, dtype=torch.float64)
        self.copies = [
            torch.stack([t.flip(0) if task % 2 and _is_index(t) else t for task in range(count)])
            for t in (curve.start[i] for i in own)
        ]

    def forward(self, offset, *copies):
        return self.loss(self.adapted, offset, copies)

    def loss(self, adapted, offset, copies):
        operands = self.curve.moved(self.shared)
        for place, (i, copy) in enumerate(zip(self.own, copies, strict=True)):
            direction = self.curve.directions.get(i)
            operand = copy.clone() if direction is None else copy + (adapted[place] + offset) * direction
            operands[i] = _tasks_second(operand) if self.curve.sample.number % 2 else operand
        return self.curve.score(operands) + adapted.sum()

    def looped(self):
        total = 0
        for offset, *copies in zip(self.offsets, *self.copies, strict=True):
            (slope,) = _slopes(self.loss(self.adapted, offset, copies), [self.adapted])
            total += self.loss(self.adapted - INNER_RATE * slope, -offset, copies) / len(self.offsets)
        gradients = torch.autograd.grad(total, [self.adapted, *self.shared.values()], materialize_grads=True)
        return torch.hstack([total, *gradients]).tolist()

    def batched(self):
        support, query = (((sign * self.offsets, *self.copies), self.offsets) for sign in (1, -1))
        result = maml.meta_backward(self, lambda loss, _: loss, support, query, lr=INNER_RATE)
        leaves = [self.adapted, *self.shared.values()]
        return torch.hstack([result.loss, *(t * 0 if t.grad is None else t.grad for t in leaves)])


def _is_index(tensor):
    return tensor.ndim > 0 and tensor.dtype in (torch.int64, torch.bool)


def _tasks_second(tensor):
    """The same values with the task axis in second place, where a folded convolution leaves it."""
    level = torch_private.vmap_level()
    if level is None or tensor.ndim == 0:
        return tensor
    whole, axis = torch_private.unwrap_batched(tensor, level)
    with torch_private.outside_transform(), torch_private.unintercepted():
        whole = whole.movedim(axis, 1).contiguous()
    return torch_private.wrap_batched(whole, 1, level)


def judge_tasks(curve, own, route="auto"):
    if curve.random:
        return "unfit", "random"
    if any(t.layout != torch.strided for t in curve.start):
        return "unfit", "sparse tensors have no task axis"
    model = _Tasks(curve, own)
    try:
        with maml.Policy(route, deterministic=True):
            expected = model.looped()
    except Exception as error:
        return "raised", str(error)[:300]
    if not all(map(math.isfinite, expected)):
        return "unfit", "on the edge of its domain"
    verdict, detail = _verdict(None, route, model.batched, expected, 1e-8)
    return "broken" if verdict in ("raised", "refused") else verdict, f"own {own}: {detail}"


def _some_of(items, number):
    """One of the ways to take some of `items` but not all, if there is any."""
    ways = [way for size in (1, 2, 3) if size < len(items) for way in itertools.combinations(items, size)]
    return ways[number % len(ways)] if ways else None


def judge(sample, route="auto"):
    """Yields a mode, a verdict and a detail for each check.

    "wrong" is wrong without a word, and "broken" raises where stock PyTorch or a loop gives the answer.
    """
    try:
        curve = Curve(sample)
    except Unfit as reason:
        yield from (
            (mode, "unfit", str(reason)) for mode in (*(MODES if sample.differentiable else ()), "tasks")
        )
        return
    moving, everything = list(curve.directions), list(range(len(sample.tensors)))
    if sample.differentiable:
        if not sample.repeated:
            yield from _derivatives(curve, moving, route)
        if some := _some_of(moving, sample.number):
            yield from _derivatives(curve, some, route)
    yield "tasks", *judge_tasks(curve, everything, route)
    if some := _some_of(everything, sample.number):
        yield "tasks", *judge_tasks(curve, some, route)
