"""Adversarial losses. Scores are raw outputs of any shape, and higher means more real."""

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.errors import UserError

LOSSES = ("wasserstein", "non_saturating")


def critic_loss(kind: str, real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    """The mean over fake scores plus the mean over real ones, without a penalty.

    The Wasserstein loss is minus the critic's estimate of the distance. The non-saturating one is the
    logistic loss of telling real from fake.
    """
    return _cost_of_low(kind, real_scores) + _cost_of_low(kind, -_widened(fake_scores))


def generator_loss(kind: str, fake_scores: Tensor) -> Tensor:
    """The mean cost of the fakes' not being taken for real."""
    return _cost_of_low(kind, fake_scores)


def _cost_of_low(kind: str, scores: Tensor) -> Tensor:
    if kind not in LOSSES:
        raise UserError(f"There is no adversarial loss {kind!r}. Choose one of {', '.join(LOSSES)}.")
    scores = _widened(scores)
    return -scores.mean() if kind == "wasserstein" else F.softplus(-scores).mean()


def _widened(scores: Tensor) -> Tensor:
    if not isinstance(scores, Tensor):
        raise UserError(f"The critic must return a tensor of scores, not a {type(scores).__name__}.")
    return scores.to(torch.promote_types(scores.dtype, torch.float32))
