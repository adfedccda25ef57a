"""One element of a convolution from its definition: the referee when two kernels disagree."""

import torch
from torch import Tensor

from maml.kernels.shape import ConvShape, Direction, untransposed


def terms(shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, index: tuple[int, ...]) -> Tensor:
    """The float64 products whose sum is element `index` of the result."""
    shape, direction, a, b = untransposed(shape, direction, a, b)
    row, column, *place = index
    ins, outs = shape.weight[1], shape.weight[0] // shape.groups
    if direction == "forward":
        a, b = a[row].narrow(0, column // outs * ins, ins), b[column]
    elif direction == "input_gradient":
        first = column // ins * outs
        a, b = a[row].narrow(0, first, outs), b[first : first + outs, column % ins]
    else:
        a, b = a[:, row // outs * ins + column], b[:, row]
    for axis, fixed in enumerate(place):
        output, tap = torch.meshgrid(
            torch.arange(shape.output[2 + axis], device=a.device),
            torch.arange(shape.kernel[axis], device=a.device),
            indexing="ij",
        )
        source = output * shape.stride[axis] - shape.padding[axis] + tap * shape.dilation[axis]
        in_a, in_b, in_result = {
            "forward": (source, tap, output),
            "input_gradient": (output, tap, source),
            "weight_gradient": (source, output, tap),
        }[direction]
        used = (in_result == fixed) & (source >= 0) & (source < shape.input[2 + axis])
        a, b = a.index_select(1 + axis, in_a[used]), b.index_select(1 + axis, in_b[used])
    return a.cpu().double() * b.cpu().double()
