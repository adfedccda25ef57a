"""A linear classifier on frozen features, in closed form: the nearest centroid, with two corrections.

Directions in which examples of one class differ count for less. And a centroid of few examples is noisy, so
it seems far from everything, which is taken off its distance. With one example a class neither can be
estimated, and this is the nearest centroid itself.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from tqdm import tqdm

# A direction counts half once the classes' scatter along it is this many times the features' whole variance.
_SHRINKAGE = 2.0
# Logits per squared distance, in units of that variance. It sets the probabilities, and changes no label.
_SHARPNESS = 20.0
# Each takes a fit of its own.
_MOST_LEFT_OUT = 500


class DiscriminantHead(nn.Module):
    """From features to logits. `labels` run from 0, and leave out no number."""

    def __init__(self, features: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.centre, self.weight, self.bias = (
            nn.Parameter(part.float().contiguous(), requires_grad=False)
            for part in _fit(F.normalize(features.double()), labels)
        )

    def forward(self, features: Tensor) -> Tensor:
        return F.linear(F.normalize(features) - self.centre, self.weight, self.bias)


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
        centre, weight, bias = _fit(unit[kept], labels[kept])
        found[left] = F.linear(unit[left] - centre, weight, bias).argmax()
    return found


def _fit(rows: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The centre to subtract, the weight and the bias."""
    centre, variance = rows.mean(dim=0), rows.var(dim=0).sum().clamp(min=1e-12)
    rows, counts = rows - centre, labels.bincount()
    centroids = rows.new_zeros(len(counts), rows.shape[1]).index_add_(0, labels, rows) / counts[:, None]
    residuals, shrinkage = rows - centroids[labels], _SHRINKAGE * variance
    identity = torch.eye(rows.shape[1], dtype=rows.dtype)
    metric = torch.cholesky_inverse(torch.linalg.cholesky(identity + residuals.T @ residuals / shrinkage))
    # An example's squared distance from its class's true mean. The metric was fitted to these residuals and
    # makes them look small, so the directions that it has used up do not count as evidence.
    used = (identity - metric).trace()
    noise = shrinkage * used / (len(rows) - len(counts) - used).clamp(min=1e-3)
    weight = centroids @ metric
    bias = (noise / counts - (weight * centroids).sum(dim=1)) / 2
    return centre, weight * _SHARPNESS / variance, bias * _SHARPNESS / variance
