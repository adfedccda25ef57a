"""One convolution call with seeded operands, which stock PyTorch and a policy can both run."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from maml.kernels.shape import ConvShape

LAYOUTS = ("dense", "channels_last", "sliced", "reversed")
KERNEL_ROUTES = ("cudnn", "contiguous", "native")
ROUTES = ("auto", *KERNEL_ROUTES)
DIRECTIONS = ("forward", "input_gradient", "weight_gradient")


def random_tensor(size, seed, dtype=torch.float64, layout="dense", device="cpu"):
    """The same values whatever the layout and device, and up to rounding whatever the real dtype."""
    wide = torch.complex128 if dtype.is_complex else torch.float64
    values = torch.randn(size, dtype=wide, generator=torch.Generator().manual_seed(seed)).to(device, dtype)
    if layout == "sliced":
        return values.new_zeros(*size[:-1], 2 * size[-1] + 1)[..., 1::2].copy_(values)
    if layout == "reversed":
        return values.new_empty(size[::-1]).permute(*reversed(range(len(size)))).copy_(values)
    if layout == "channels_last" and len(size) > 2:
        return values.new_empty(size[0], *size[2:], size[1]).movedim(-1, 1).copy_(values)
    return values


@dataclass(frozen=True)
class ConvCase:
    input: tuple
    weight: tuple
    stride: tuple
    padding: tuple | str
    dilation: tuple
    groups: int = 1
    # None for an ordinary convolution.
    output_padding: tuple | None = None
    bias: bool = True
    layouts: tuple = ("dense", "dense", "dense")  # Of the input, the weight and the output's gradient.

    @property
    def transposed(self):
        return self.output_padding is not None

    def operands(self, dtype=torch.float64, device="cpu"):
        """Leaves: the input, the weight and perhaps the bias."""
        channels = self.weight[1] * self.groups if self.transposed else self.weight[0]
        sizes = (self.input, self.weight, (channels,))[: 2 + self.bias]
        return tuple(
            random_tensor(size, seed, dtype, self.layouts[seed], device).detach().requires_grad_()
            for seed, size in enumerate(sizes)
        )

    def output_gradient(self, y):
        return random_tensor(y.shape, 3, y.dtype, self.layouts[2], y.device)

    def __call__(self, x, w, bias=None):
        rank = len(self.stride)
        if self.transposed:
            settings = (self.stride, self.padding, self.output_padding, self.groups, self.dilation)
            return getattr(F, f"conv_transpose{rank}d")(x, w, bias, *settings)
        return getattr(F, f"conv{rank}d")(x, w, bias, self.stride, self.padding, self.dilation, self.groups)

    def results(self, dtype=torch.float64, device="cpu"):
        """The output, then the gradient of each operand."""
        operands = self.operands(dtype, device)
        y = self(*operands)
        return (y, *torch.autograd.grad(y, operands, self.output_gradient(y)))

    def shape(self, output, dtype, device="cpu"):
        """The kernels' key, for a batched case with numeric padding."""
        last = len(self.stride) > 1 and "channels_last" in self.layouts[:2]
        geometry = (self.stride, self.padding, self.dilation, self.groups, self.transposed)
        return ConvShape(self.input, self.weight, tuple(output), *geometry, last, dtype, torch.device(device))


PLAIN = ConvCase((2, 4, 9, 8), (6, 4, 3, 3), (1, 1), (1, 1), (1, 1))
EXAMPLES = {
    "plain": PLAIN,
    "remainder": ConvCase((2, 4, 9), (6, 2, 2), (3,), (3,), (2,), groups=2),
    "depthwise": ConvCase((1, 3, 4, 5, 6), (6, 1, 2, 1, 3), (1, 2, 2), (0, 1, 1), (2, 1, 1), groups=3),
    "transposed": ConvCase((2, 4, 5, 4), (4, 3, 3, 2), (2, 3), (1, 0), (1, 2), 2, output_padding=(1, 2)),
}


def random_case(random, *, sugar=True):
    """Valid calls of every kind. `sugar` adds what never reaches a kernel: string padding, no batch axis."""
    pick = random.randint
    rank, transposed, groups = pick(1, 3), random.random() < 0.4, random.choice((1, 1, 2, 3))
    word = random.choice((None, None, None, "same", "valid")) if sugar and not transposed else None
    axes = []
    for _ in range(rank):
        kernel, dilation = pick(1, 4 if rank < 3 else 3), random.choice((1, 1, 1, 2, 3))
        stride = 1 if word == "same" else random.choice((1, 1, 2, 3))
        padding = 0 if word else random.choice((0, 0, 1, 2, kernel + 1))
        extra, reach = pick(0, max(stride, dilation) - 1), dilation * (kernel - 1) + 1
        if transposed:
            least = 1 - (reach + extra - 2 * padding - 1) // stride
        else:
            least = 1 if word == "same" else reach - 2 * padding
        axes.append((max(1, least) + pick(0, 6 - rank), kernel, stride, padding, dilation, extra))
    size, kernel, stride, padding, dilation, extra = zip(*axes, strict=True)
    into, out = pick(1, 3), pick(1, 3)
    batch = () if sugar and random.random() < 0.15 else (pick(1, 3),)
    return ConvCase(
        (*batch, groups * into, *size),
        (groups * into, out, *kernel) if transposed else (groups * out, into, *kernel),
        stride,
        word or padding,
        dilation,
        groups,
        extra if transposed else None,
        random.random() < 0.7,
        tuple(random.choice(("dense", "channels_last", *LAYOUTS)) for _ in range(3)),
    )
