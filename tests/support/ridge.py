"""R2-D2's head, and backbones without one, for configs to name."""

import torch
import torch.nn.functional as F
from torch import nn


class Ridge(nn.Module):
    """Ridge regression from the features to one-hot labels, for an `nn.Sequential`."""

    def __init__(self):
        super().__init__()
        self.log_penalty, self.scale = nn.Parameter(torch.tensor(0.5)), nn.Parameter(torch.tensor(3.0))

    def forward(self, model, batch):
        x = model[:-1](batch[0])
        y = F.one_hot(batch[1], model[-1].out_features).to(x)
        gram = x @ x.T + self.log_penalty.exp() * torch.eye(len(x), device=x.device)
        return {f"{len(model) - 1}.weight": self.scale * torch.linalg.solve(gram, y).T @ x}


def backbone(width=None):
    """For glyphs. It gives 36 features, or ends in a linear layer of `width` outputs."""
    layers = nn.Conv2d(1, 4, 5, 4), nn.BatchNorm2d(4), nn.Tanh(), nn.AdaptiveAvgPool2d(3), nn.Flatten()
    return nn.Sequential(*layers, *[nn.Linear(36, width, bias=False)] if width else [])
