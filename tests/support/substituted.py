"""What every substituted operator owes: stock's result, and derivatives that match finite differences."""

import re
from copy import deepcopy

import pytest
import torch
from torch.func import grad, jvp, vmap

import maml
from tests.support.derivatives import assert_matches_finite_differences, assert_near
from tests.support.meta_oracle import assert_batched, mse, per_task, trainable


def leaves(*shapes, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    return [
        torch.randn(shape, dtype=torch.float64, generator=generator).to(dtype).requires_grad_()
        for shape in shapes
    ]


def noted(policy):
    return {note.subject for note in policy.report().notes}


def seeded(function, *inputs):
    torch.default_generator.manual_seed(0)
    return function(*inputs)


def curved(function):
    """A scalar of `function`'s result, none of whose derivatives vanishes."""
    return lambda *inputs: (seeded(function, *inputs) + 0.3).sin().sum()


def _layout(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_like_stock(function, inputs, name=None, *, gradients=True, at_least=0):
    """The same values, dtype, layout and first derivatives. With `name`, from that substitute."""
    expected = seeded(function, *inputs)
    with maml.Policy() as policy:
        actual = seeded(function, *inputs)
    assert name is None or name in noted(policy)
    assert (actual.dtype, actual.requires_grad) == (expected.dtype, expected.requires_grad)
    assert _layout(actual) == _layout(expected)
    tolerance = 1e-10 if actual.dtype == torch.float64 else 1e-5 if actual.dtype == torch.float32 else 4e-2
    tolerance = max(tolerance, at_least)
    assert_near([actual], [expected], tolerance)
    if gradients and expected.requires_grad:
        ours, stock = (torch.autograd.grad(y.sin().sum(), inputs) for y in (actual, expected))
        assert [(g.dtype, g.layout) for g in ours] == [(g.dtype, g.layout) for g in stock]
        narrow = torch.is_autocast_enabled("cpu") or any(t.element_size() == 2 for t in inputs)
        assert_near(
            [g.to_dense() for g in ours], [g.to_dense() for g in stock], 6e-2 if narrow else tolerance
        )


def assert_like_stock_in_every_precision(function, inputs, *, rounding=0):
    for dtype in (torch.float32, torch.bfloat16):
        cast = [t.detach().to(dtype).requires_grad_() for t in inputs]
        for autocast in (False, True):
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                try:
                    seeded(function, *cast)
                except RuntimeError:
                    assert dtype == torch.bfloat16
                    assert_same_error(function, *cast)
                else:
                    full = dtype == torch.float32
                    assert_like_stock(function, cast, gradients=full, at_least=0 if full else rounding)
    with torch.no_grad():
        assert_like_stock(function, inputs)


def assert_same_error(function, *args, **kwargs):
    with pytest.raises((RuntimeError, ValueError, IndexError, AssertionError, TypeError)) as stock:
        function(*args, **kwargs)
    with maml.Policy(), pytest.raises(stock.type, match=re.escape(str(stock.value)[:60])):
        function(*args, **kwargs)


def assert_third_order(function, inputs):
    with maml.Policy():
        for order in (1, 2, 3):
            assert_matches_finite_differences(curved(function), inputs, order)


def assert_transforms(function, inputs):
    """Every nesting of forward and reverse mode gives the second derivative, and `vmap` the loop's result."""
    points = tuple(t.detach() for t in inputs)
    directions = tuple(t.detach().flip(0) for t in leaves(*(t.shape for t in inputs)))
    scalar, everything = curved(function), tuple(range(len(inputs)))

    def forward(f):
        return lambda *at: jvp(f, at, directions)[1]

    def reverse(f):
        return lambda *at: sum(
            (g * d).sum() for g, d in zip(grad(f, everything)(*at), directions, strict=True)
        )

    ahead, behind = ([p + s * d for p, d in zip(points, directions, strict=True)] for s in (1e-6, -1e-6))
    with maml.Policy():
        expected = (reverse(scalar)(*ahead) - reverse(scalar)(*behind)) / 2e-6
        for outer, inner in ((forward, forward), (reverse, forward), (forward, reverse)):
            assert_near([outer(inner(scalar))(*points)], [expected], 1e-6)
        mapped = vmap(function)(*(torch.stack((p, -p)) for p in points))
    assert_near(mapped, [function(*points), function(*(-p for p in points))], 1e-10)


def assert_slope(model, value, gradients):
    """`gradients` is the gradient of `value(model)`, which stock PyTorch computes."""
    directions = [t.detach() for t in leaves(*(p.shape for p in trainable(model)))]
    starts = [p.detach().clone() for p in trainable(model)]

    def at(distance):
        for p, start, direction in zip(trainable(model), starts, directions, strict=True):
            p.data.copy_(start + distance * direction)
        return value(model).item()

    slope = (at(1e-6) - at(-1e-6)) / 2e-6
    at(0)
    assert abs(slope) > 1e-4
    claimed = sum((g.to_dense() * d).sum() for g, d in zip(gradients, directions, strict=True))
    assert claimed.item() == pytest.approx(slope, rel=1e-6, abs=1e-8)


def _gradients(value, model):
    return torch.autograd.grad(value, trainable(model), materialize_grads=True)


def _stock_maml(model, support, query, steps, lr):
    """The mean query loss, from first derivatives only."""
    start, losses = deepcopy(model.state_dict()), []
    for (xs, ys), (xq, yq) in zip(per_task(support), per_task(query), strict=True):
        for _ in range(steps):
            for p, gradient in zip(trainable(model), _gradients(mse(model(xs), ys), model), strict=True):
                p.data -= lr * gradient
        losses.append(mse(model(xq), yq).detach())
        model.load_state_dict(start)
    return torch.stack(losses).mean()


def assert_clients(model, support, query, name):
    """`meta_backward`, `adapt`, `hvp` and `gradient_penalty` against differences of stock's gradients."""
    settings = {"steps": 2, "lr": 0.05}
    with maml.Policy() as policy:
        maml.meta_backward(model, mse, support, query, **settings)
    assert_batched(policy)
    assert name in noted(policy)
    batched = [p.grad.to_dense() for p in trainable(model)]
    assert_slope(model, lambda m: _stock_maml(m, support, query, **settings), batched)

    tasks = zip(per_task(support), per_task(query), strict=True)
    losses = [mse(maml.adapt(model, mse, task, **settings)(x), y) for task, (x, y) in tasks]
    assert_near([g.to_dense() for g in _gradients(torch.stack(losses).mean(), model)], batched, 1e-10)

    x, y = per_task(support)[0]
    vector = {key: p.detach().cos() for key, p in model.named_parameters() if p.requires_grad}

    def along_vector(m):
        return sum((g * v).sum() for g, v in zip(_gradients(mse(m(x), y), m), vector.values(), strict=True))

    assert_slope(model, along_vector, maml.hvp(model, mse, (x, y), vector).values())


def assert_penalty(critic, x):
    """The penalty's gradient, and that of a step on it, which is a third derivative."""

    def by_hand(m):
        at = x.clone().requires_grad_()
        (slope,) = torch.autograd.grad(m(at).sum(), at)
        return (slope.flatten(1).norm(dim=1) - 1).square().mean()

    assert_slope(critic, by_hand, _gradients(maml.gradient_penalty(critic, x, x), critic))
    objective = maml.Objective(lambda m, batch: maml.gradient_penalty(m, batch, batch))

    def after_a_step(m):
        return maml.adapt(m, objective, x, steps=1, lr=0.01)(x).sin().sum()

    assert_slope(critic, after_a_step, _gradients(after_a_step(critic), critic))
