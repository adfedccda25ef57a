"""Whole random networks and their data, with sizes of one on every axis and any strides."""

import random
from copy import deepcopy
from dataclasses import dataclass

import torch
from torch import nn

LAYOUTS = ("dense", "channels_last", "permuted", "odd_ones", "odd_channels_last", "gaps", "expanded")
OUTPUTS = 2
# Large, so that a norm over two values is well conditioned.
_EPS = 0.05


def restrided(tensor, layout, rng, channels=1):
    """The same values in another layout. "expanded" changes the values too: it repeats them along an axis."""
    size = tensor.shape
    if layout == "dense" or not size:
        return tensor
    if layout == "expanded":
        return tensor.narrow(rng.randrange(len(size)), 0, 1).expand(size)
    order = list(range(len(size)))
    if layout in ("permuted", "gaps"):
        rng.shuffle(order)
    elif layout.endswith("channels_last") and len(size) > channels:
        order.append(order.pop(channels))
    strides, extent = [0] * len(size), 2 if layout == "gaps" else 1
    for axis in reversed(order):
        strides[axis], extent = extent, extent * size[axis]
    if layout in ("odd_ones", "odd_channels_last", "gaps"):
        odd = (0, 1, 2, 4, 7, 1000)
        strides = [stride if n > 1 else rng.choice(odd) for stride, n in zip(strides, size, strict=True)]
    return tensor.new_zeros(extent).as_strided(size, strides).copy_(tensor)


@dataclass(frozen=True)
class Block:
    channels: int
    kernel: int
    stride: int
    dilation: int
    kind: str
    bias: bool
    norm: str
    activation: str
    pool: str


class Residual(nn.Sequential):
    def forward(self, x):
        y = super().forward(x)
        return x + y if x.shape == y.shape else y


def _layers(block, rank, size, samples):
    """For inputs of `size`, of which a batch has at least `samples`."""

    def of_rank(name):
        return getattr(nn, f"{name}{rank}d")

    groups = size[0] if block.kind == "grouped" else 1
    channels = groups * (min(block.channels, 2) if groups > 1 else block.channels)
    transposed = block.kind == "transposed"
    padding = 0 if transposed else block.dilation * (block.kernel // 2)
    geometry = {"stride": block.stride, "padding": padding, "dilation": 1 if transposed else block.dilation}
    conv = of_rank("ConvTranspose" if transposed else "Conv")
    layers = [conv(size[0], channels, block.kernel, groups=groups, bias=block.bias, **geometry)]
    size = layers[0](torch.zeros(1, *size)).shape[1:]
    pixels = size[1:].numel()
    if block.norm in ("batch", "plain_batch") and samples * pixels > 1:
        plain = block.norm == "plain_batch"
        layers.append(of_rank("BatchNorm")(channels, _EPS, affine=not plain, track_running_stats=not plain))
    elif block.norm in ("batch", "frozen"):
        layers.append(Frozen(channels))
    elif block.norm == "instance" and pixels > 1:
        layers.append(of_rank("InstanceNorm")(channels, _EPS, affine=True, track_running_stats=block.bias))
    elif block.norm == "group" and samples * size.numel() > 1:
        layers.append(nn.GroupNorm(1, channels, _EPS))
    elif block.norm == "layer":
        layers.append(nn.LayerNorm(size, _EPS))
    activations = {"tanh": nn.Tanh(), "relu": nn.ReLU(), "leaky": nn.LeakyReLU(0.2, inplace=block.bias)}
    pools = {
        "max": of_rank("MaxPool")(2, ceil_mode=True),
        "average": of_rank("AvgPool")(1, 2),
        "adaptive": of_rank("AdaptiveAvgPool")(1),
        "upsample": nn.Upsample(scale_factor=2),
    }
    layers.append(activations[block.activation])
    return layers + [pools[name] for name in pools if name == block.pool]


class Frozen(nn.Module):
    """Normalises by fixed statistics in either mode, as a pretrained backbone's layers often do."""

    def __init__(self, channels):
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))
        self.mean, self.var = nn.Buffer(torch.zeros(channels)), nn.Buffer(torch.ones(channels))

    def forward(self, x):
        return nn.functional.batch_norm(x, self.mean, self.var, self.weight, self.bias)


@dataclass(frozen=True)
class Network:
    size: tuple
    blocks: tuple
    residual: bool
    tasks: int
    samples: tuple
    training: bool
    dtype: torch.dtype
    data_layout: str
    weight_layout: str
    seed: int

    def build(self, device="cpu"):
        """The model, and its support and query sets."""
        rng = random.Random(self.seed)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.seed)
            model, size = nn.Sequential(), self.size
            for block in self.blocks:
                layers = _layers(block, len(size) - 1, size, min(self.samples))
                model.append((Residual if self.residual else nn.Sequential)(*layers))
                size = deepcopy(model[-1])(torch.zeros(2, *size)).shape[1:]
            model.extend([nn.Flatten(), nn.Linear(size.numel(), OUTPUTS)])
            model.to(device, self.dtype).train(self.training)
            for tensor in (*model.parameters(), *model.buffers()):
                if tensor.is_floating_point():
                    # No zero bias, which would put a ReLU on its kink, and some negative scales.
                    moved = tensor.data + (torch.rand(tensor.shape) - 0.5).to(tensor) / 3
                    if isinstance(tensor, nn.Parameter) and tensor.ndim == 1 and rng.random() < 0.2:
                        moved[0] *= -1
                    tensor.data = restrided(moved, self.weight_layout, rng)
            sets = []
            for count in self.samples:
                x, y = (
                    torch.randn(self.tasks, count, *s).to(device, self.dtype) for s in (self.size, [OUTPUTS])
                )
                sets.append((restrided(x, self.data_layout, rng, channels=2), y))
        return model, *sets


def plain_copy(value, dtype=torch.float64):
    """A model, or a tuple of tensors, on the CPU and with the usual strides."""
    if isinstance(value, tuple):
        return tuple(plain_copy(part, dtype) for part in value)
    if isinstance(value, torch.Tensor):
        return torch.empty(value.shape, dtype=dtype).copy_(value.detach())
    copy = deepcopy(value).cpu()
    for tensor in (*copy.parameters(), *copy.buffers()):
        if tensor.is_floating_point():
            tensor.data = plain_copy(tensor, dtype)
    return copy


def random_network(rng):
    pick = rng.choice
    rank = pick([1, 2, 2, 2, 3])
    blocks = tuple(
        Block(
            channels=pick([1, 1, 2, 3, 4, 16] if rank == 2 else [1, 2, 3]),
            kernel=pick([1, 2, 3, 3]),
            stride=pick([1, 1, 2]),
            dilation=pick([1, 1, 1, 2]),
            kind=pick(["plain", "plain", "plain", "grouped", "transposed"]),
            bias=pick([True, True, False]),
            norm=pick(
                ["none", "batch", "batch", "batch", "plain_batch", "frozen", "instance", "group", "layer"]
            ),
            activation=pick(["tanh", "relu", "leaky"]),
            pool=pick(["none", "none", "max", "max", "average", "adaptive", *["upsample"] * (rank < 3)]),
        )
        for _ in range(pick([1, 2, 2, 3] if rank < 3 else [1, 2]))
    )
    return Network(
        size=(pick([1, 1, 2, 3]), *(pick([1, 1, 2, 3, 5]) for _ in range(rank))),
        blocks=blocks,
        residual=pick([False, False, True]),
        tasks=pick([1, 2, 3, 3, 8]),
        samples=(pick([1, 1, 2, 4]), pick([1, 1, 3])),
        training=pick([True, True, False]),
        dtype=pick([torch.float32, torch.float64]),
        data_layout=pick(LAYOUTS),
        weight_layout=pick(["dense", "dense", *LAYOUTS[:-1]]),
        seed=rng.randrange(2**31),
    )
