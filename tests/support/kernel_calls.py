"""Call a raw kernel on a `ConvCase`, and compare it with stock PyTorch in float64."""

from dataclasses import replace

import torch

from tests.support.conv_case import DIRECTIONS
from tests.support.derivatives import assert_near

TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.bfloat16: 3e-2}


def calls(case, dtype, device="cpu"):
    """The arguments of a kernel for each direction, with the float64 result."""
    # The values are the same in any layout, and stock PyTorch raises on some.
    expected = replace(case, layouts=("dense",) * 3).results()
    shape = case.shape(expected[0].shape, dtype, device)
    x, w, *bias = (t.detach() for t in case.operands(dtype, device))
    y = case.output_gradient(expected[0].to(device, dtype))
    operands = ((x, w, bias[0] if bias else None), (y, w, None), (x, y, None))
    return [((shape, d, *o), e) for d, o, e in zip(DIRECTIONS, operands, expected[:3], strict=True)]


def check(run, arguments, expected):
    shape, _, a, b, _ = arguments
    before = a.clone(), b.clone()
    result = run(*arguments)
    assert_near([result], [expected], TOLERANCE[shape.dtype])
    assert result.dtype == shape.dtype
    # On axes of size one too, or a compiled call would depend on which kernel is chosen.
    assert result.stride() == shape.empty(tuple(result.shape)).stride()
    result.zero_()
    assert_near((a, b), before, 0)
