"""Random convolutions. Importing this skips the test module where Hypothesis is not installed."""

import pytest

from tests.support.conv_case import LAYOUTS, ConvCase

given = pytest.importorskip("hypothesis").given
settings = pytest.importorskip("hypothesis").settings
st = pytest.importorskip("hypothesis.strategies")


@st.composite
def conv_cases(draw, *, sugar=True):
    """Valid calls of every kind. `sugar` adds what never reaches a kernel: string padding, no batch axis."""
    # Shrinking towards small numbers would spend most examples on 1x1 convolutions.
    random = draw(st.randoms(use_true_random=True))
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
