"""A linear classifier on frozen features, in closed form: the nearest centroid by cosine, with a correction.

Directions in which examples of one class differ count for less. With one example a class there are none, and
this is the nearest centroid itself. A distance would make a noisy centroid of few examples seem far from
everything, which the cosine does not.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

# Logits per cosine, in units of the features' variance. It sets the probabilities, and changes no label.
_SHARPNESS = 20.0
# Each takes a fit of its own.
_MOST_LEFT_OUT = 500


class DiscriminantHead(nn.Module):
    """From features to logits. `labels` run from 0, and leave out no number."""

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        super().__init__()
        weight = _fit(F.normalize(features.double()), labels)
        self.weight = nn.Parameter(weight.float().contiguous(), requires_grad=False)

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features), self.weight)


def left_out_labels(features: Tensor, labels: Tensor) -> Tensor:
    """The label that each example gets from a head fitted to all the others.

    It is -1 for a class's only example, and for those beyond a fixed draw of `_MOST_LEFT_OUT`.
    """
    unit, found = F.normalize(features.double()), torch.full_like(labels, -1)
    if len(unit) < unit.shape[1]:  # Only their span matters, and it is quicker.
        unit = unit @ torch.linalg.qr(unit.T).Q
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
    chosen = order[labels.bincount()[labels[order]] > 1][:_MOST_LEFT_OUT]
    for left in tqdm(chosen.tolist(), desc="Leaving one out", leave=False, disable=None):
        kept = torch.arange(len(labels)) != left
        found[left] = F.linear(unit[left], _fit(unit[kept], labels[kept])).argmax()
    return found


def _fit(rows: Tensor, labels: Tensor) -> Tensor:
    """The weight, for rows of unit length."""
    variance, counts = rows.var(dim=0).sum().clamp(min=1e-12), labels.bincount()
    centroids = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, labels, rows) / counts[:, None]
    residuals = rows - centroids[labels]
    # A direction counts half once the classes' scatter along it equals the features' whole variance.
    scatter = torch.eye(rows.shape[1], dtype=rows.dtype) + residuals.T @ residuals / variance
    weight = torch.cholesky_solve(centroids.T, torch.linalg.cholesky(scatter)).T
    weight = weight / (weight * centroids).sum(dim=1, keepdim=True).sqrt().clamp(min=1e-12)
    # What all classes share would only cost float32 its digits.
    return (weight - weight.mean(dim=0)) * _SHARPNESS / variance
