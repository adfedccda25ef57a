"""A GAN for points whose passes move buffers and draw from every kind of random stream."""

import random

import torch
from torch import nn


class Jitter(nn.Module):
    def __init__(self):
        super().__init__()
        self.own = torch.Generator().manual_seed(0)

    def forward(self, x):
        return x * (1 + random.random()) + torch.rand(x.shape, generator=self.own)


def generator():
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 2))


def critic():
    first = nn.utils.parametrizations.spectral_norm(nn.Linear(2, 6))
    last = nn.utils.spectral_norm(nn.Linear(6, 1))
    return nn.Sequential(first, nn.Tanh(), nn.Dropout(), Jitter(), last)
