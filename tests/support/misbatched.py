"""A layer that is right for one task, and wrong for batched tasks."""

from torch import nn

from maml import torch_private


class Misbatched(nn.Module):
    def __init__(self, factor, only=None):
        super().__init__()
        self.factor, self.only = factor, only

    def forward(self, x):
        spoilt = torch_private.transforms_active() and self.only in (None, x.dtype)
        # The value stays, so that only the gradient shows it.
        return x.detach() + (x - x.detach()) * self.factor if spoilt else x
