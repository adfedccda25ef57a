"""A critic's gradient, Hessian-vector products and an ordinary step, beside stock PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import maml
from benchmarks.workload import PLAIN, Setting, Step, Workload, convolution_flops, gradients_of, noise, seeded


@dataclass(frozen=True)
class Network:
    build: Callable[[], nn.Module]
    images: tuple[int, ...]
    small_images: tuple[int, ...]
    loss_fn: Callable[[Tensor, Tensor], Tensor] = F.mse_loss
    # With classes the targets are labels; without, they are images with values between 0 and 1.
    classes: int = 0

    def batch(self, setting: Setting) -> tuple[Tensor, Tensor]:
        size = self.small_images if setting.small else self.images
        x = noise(setting, *size)
        if self.classes:
            return x, torch.randint(self.classes, size[:1]).to(setting.device)
        return x, noise(setting, *size).sigmoid()

    def flops(self, first: int, later: int) -> float:
        return convolution_flops(self.build, self.images, first, later)


def _critic() -> nn.Module:
    layers: list[nn.Module] = []
    for channels, filters in ((1, 64), (64, 128), (128, 256)):
        layers += [nn.Conv2d(channels, filters, 5, stride=2, padding=2), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(256 * 4 * 4, 1))


def _depthwise() -> nn.Module:
    first, second = (nn.Conv2d(64, 64, 3, padding=1, groups=64) for _ in range(2))
    return nn.Sequential(first, nn.Tanh(), second)


def _one_channel() -> nn.Module:
    return nn.Sequential(*(nn.Conv2d(1, 1, 3, padding=d, dilation=d, bias=False) for d in (1, 2)))


def _resnet18() -> nn.Module:
    from torchvision.models import resnet18

    return resnet18(num_classes=10)


def _encoder_layer() -> nn.Module:
    return nn.TransformerEncoderLayer(256, 4, 1024, dropout=0.0, activation="gelu", batch_first=True)


CRITIC = Network(_critic, (50, 1, 28, 28), (4, 1, 28, 28))
DEPTHWISE = Network(_depthwise, (16, 64, 28, 28), (2, 64, 8, 8))
HUGE = Network(_one_channel, (1, 1, 3591, 3591), (1, 1, 67, 67), F.binary_cross_entropy_with_logits)
RESNET = Network(_resnet18, (64, 3, 32, 32), (8, 3, 32, 32), F.cross_entropy, classes=10)


def plain_penalty(critic: nn.Module, real: Tensor, fake: Tensor) -> Tensor:
    share = torch.rand(len(real), 1, 1, 1, dtype=real.dtype, device=real.device)
    points = torch.lerp(fake, real, share).requires_grad_()
    (gradient,) = torch.autograd.grad(critic(points).sum(), points, create_graph=True)
    return (gradient.flatten(1).norm(dim=1) - 1).square().mean()


def _critic_step(penalty: Callable[..., Tensor], setting: Setting) -> Step:
    critic = seeded(CRITIC.build, setting)
    real, fake = CRITIC.batch(setting)

    def backward() -> None:
        torch.manual_seed(0)  # The same points between real and fake for every contender.
        (critic(fake).mean() - critic(real).mean() + 10 * penalty(critic, real, fake)).backward()

    return gradients_of(critic, backward)


def plain_hvp(
    model: nn.Module, loss_fn: Callable[..., Tensor], batch: tuple[Tensor, Tensor], vector: dict[str, Tensor]
) -> dict[str, Tensor]:
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(loss_fn(model(batch[0]), batch[1]), parameters, create_graph=True)
    return dict(zip(vector, torch.autograd.grad(gradients, parameters, list(vector.values())), strict=True))


def _hvp_step(network: Network, hvp: Callable[..., dict[str, Tensor]], setting: Setting) -> Step:
    model, batch = seeded(network.build, setting), network.batch(setting)
    vector = {name: noise(setting, *p.shape) for name, p in model.named_parameters()}
    return lambda: list(hvp(model, network.loss_fn, batch, vector).values())


def _ordinary_step(network: Network, setting: Setting) -> Step:
    model, (x, y) = seeded(network.build, setting), network.batch(setting)
    return gradients_of(model, lambda: network.loss_fn(model(x), y).backward())


def _hvp_workload(name: str, network: Network) -> Workload:
    ours, plain = (partial(_hvp_step, network, hvp) for hvp in (maml.hvp, plain_hvp))
    return Workload(name, ours, {PLAIN: plain}, partial(network.flops, 4, 9))


def _written_out_hvp(*args: Any) -> dict[str, Tensor]:
    """Of stock PyTorch's attention kernels, only this one has a second derivative."""
    with sdpa_kernel(SDPBackend.MATH):
        return plain_hvp(*args)


def _attention_workload(tokens: int) -> Workload:
    # The float64 check must take the same path, and blocks start above 512 tokens.
    network = Network(_encoder_layer, (1, tokens, 256), (1, min(tokens, 600), 256))
    ours, plain = (partial(_hvp_step, network, hvp) for hvp in (maml.hvp, _written_out_hvp))
    return Workload(f"attention-{tokens}", ours, {PLAIN: plain})


WORKLOADS = [
    Workload(
        "critic",
        partial(_critic_step, maml.gradient_penalty),
        {PLAIN: partial(_critic_step, plain_penalty)},
        # Three passes each for real and fake (two in the first layer), and four for the penalty.
        partial(CRITIC.flops, 8, 10),
    ),
    _hvp_workload("depthwise-hvp", DEPTHWISE),
    _hvp_workload("huge-hvp", HUGE),
    _hvp_workload("resnet18-hvp", RESNET),
    Workload(
        "resnet18-step",
        partial(_ordinary_step, RESNET),
        {PLAIN: partial(_ordinary_step, RESNET)},
        partial(RESNET.flops, 2, 3),
    ),
    *map(_attention_workload, (512, 1024, 4096)),
]
