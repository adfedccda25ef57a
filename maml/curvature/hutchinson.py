"""The trace and the diagonal. For random signs z, the mean of z * Hz is the diagonal."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf, sqrt

import torch
from torch import Tensor

from maml.curvature.basis import signs
from maml.curvature.products import Products
from maml.functional.weights import Tensors, layer_of


@dataclass(frozen=True)
class Estimate:
    estimate: float
    standard_error: float


@dataclass(frozen=True)
class Trace(Estimate):
    """An estimate of a matrix's trace, and of the traces of its diagonal blocks.

    Attributes:
        estimate: The whole trace.
        standard_error: Its standard error over the random vectors. With a single one it is infinite.
        per_layer: By module name, an object with the `estimate` and `standard_error` of that block.
        per_parameter: The same by parameter name.
    """

    per_layer: dict[str, Estimate]
    per_parameter: dict[str, Estimate]


@dataclass(frozen=True)
class Diagonal:
    """The diagonal of a matrix, as dicts of tensors that are keyed and shaped like the parameters.

    Attributes:
        estimate: The entries of the diagonal.
        standard_error: Each entry's standard error over the random vectors, or zeros if it is exact.
    """

    estimate: Tensors
    standard_error: Tensors


def trace(matrix: Products, probes: int, generator: torch.Generator) -> Trace:
    space = matrix.space
    sums = [
        torch.stack([part.sum() for part in sample.split(space.sizes)])
        for sample in _samples(matrix, probes, generator)
    ]
    table = torch.stack(sums).cpu().double()
    parameters = dict(zip(space.parameters, table.T, strict=True))
    layers: Tensors = {}
    for name, column in parameters.items():
        layer = layer_of(name.rpartition(".")[0]) or name  # The model's own parameters each count as one.
        layers[layer] = layers.get(layer, 0) + column
    total = _estimate(table.sum(1))
    return Trace(
        total.estimate,
        total.standard_error,
        per_layer={name: _estimate(column) for name, column in layers.items()},
        per_parameter={name: _estimate(column) for name, column in parameters.items()},
    )


def diagonal(matrix: Products, probes: int, generator: torch.Generator) -> Diagonal:
    mean, squares = (matrix.space.empty(1)[0].zero_() for _ in range(2))
    for count, sample in enumerate(_samples(matrix, probes, generator), start=1):
        sample -= mean
        mean.add_(sample, alpha=1 / count)
        squares.addcmul_(sample, sample, value=1 - 1 / count)
    error = squares.div_(probes * (probes - 1)).sqrt_() if probes > 1 else squares.fill_(inf)
    return Diagonal(matrix.space.unflatten(mean), matrix.space.unflatten(error))


def exact_diagonal(matrix: Products) -> Diagonal:
    space = matrix.space
    entries = space.empty(1)[0]
    for start in range(0, space.size, matrix.group):
        units = space.empty(min(matrix.group, space.size - start)).zero_()
        units.diagonal(start).fill_(1)
        products = matrix.multiply_rows(units, torch.empty_like(units))
        entries[start : start + len(units)] = products.diagonal(start)
    return Diagonal(space.unflatten(entries), space.unflatten(torch.zeros_like(entries)))


def _samples(matrix: Products, probes: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Each z * Hz, in memory that is used again."""
    rows, products = (matrix.space.empty(min(matrix.group, probes)) for _ in range(2))
    for start in range(0, probes, matrix.group):
        z = signs(rows[: probes - start], generator)
        yield from matrix.multiply_rows(z, products[: len(z)]).mul_(z)


def _estimate(samples: Tensor) -> Estimate:
    error = float(samples.std()) / sqrt(len(samples)) if len(samples) > 1 else inf
    return Estimate(float(samples.mean()), error)
