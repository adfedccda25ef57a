"""Derivatives of any order, and finite differences to hold them against."""

import torch

from tests.support.conv_case import random_tensor


def _directions(tensors, order):
    return [random_tensor(t.shape, 100 * order + i, t.dtype, device=t.device) for i, t in enumerate(tensors)]


def _dot(tensors, directions):
    return sum((t * d).sum() for t, d in zip(tensors, directions, strict=True))


def derivative(function, inputs, order, *, create_graph=False):
    """The gradient of a scalar `function`, after `order - 1` derivatives along fixed random directions."""
    value = function(*inputs)
    for level in range(1, order):
        value = _dot(torch.autograd.grad(value, inputs, create_graph=True), _directions(inputs, level))
    return torch.autograd.grad(value, inputs, create_graph=create_graph)


def assert_matches_finite_differences(function, inputs, order, *, step=1e-6, tolerance=1e-6):
    """Check, input by input, the derivative of `order` against central differences of the one below."""

    def below(points):
        points = [point.detach().requires_grad_() for point in points]
        if order == 1:
            return function(*points).item()
        return _dot(derivative(function, points, order - 1), _directions(points, order - 1)).item()

    gradients = derivative(function, inputs, order)
    scale = max(1.0, *(gradient.norm().item() for gradient in gradients))
    for index, direction in enumerate(_directions(inputs, order)):
        ahead, behind = (
            below([t + shift * direction if i == index else t for i, t in enumerate(inputs)])
            for shift in (step, -step)
        )
        numeric, analytic = (ahead - behind) / (2 * step), (gradients[index] * direction).sum().item()
        assert abs(numeric - analytic) <= tolerance * scale, (
            f"order {order}, input {index}: {analytic} against {numeric}"
        )


def assert_near(actual, expected, tolerance):
    """Each tensor is within `tolerance` of its reference, relative to that one's largest entry."""
    for index, (a, e) in enumerate(zip(actual, expected, strict=True)):
        assert a.shape == e.shape
        error = (a.detach().to(e) - e.detach()).abs().max().item()
        assert error <= tolerance * max(1.0, e.detach().abs().max().item()), (
            f"tensor {index} is off by {error}"
        )


def stock_differentiates_in_inference_mode():
    """PyTorch 2.11 gives zeros instead."""
    with torch.inference_mode():
        return torch.func.grad(torch.square)(torch.tensor(3.0)) == 6


def with_weights(model, weights, function):
    """`function()`, while `model` holds `weights` in place of its parameters of those names."""
    holder = torch.nn.ModuleDict({"model": model})
    holder.forward = function
    return torch.func.functional_call(holder, {f"model.{name}": value for name, value in weights.items()}, ())
