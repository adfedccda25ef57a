"""Keep a linear layer of an odd width, such as a vocabulary's, on a GPU's tensor cores.

In half precision, cuBLAS's fast kernels need rows that are a multiple of 16 bytes long.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.ops.context import Chooser, to_autocast_dtype
from maml.ops.substitution import computed_in, is_dense_float

_HALF = (torch.float16, torch.bfloat16)
_ALIGNED, _TILE = 8, 64
# Below these, the copies of the weight and the result cost more than the faster product saves.
FEWEST_PRODUCTS = 2**30
_FEWEST_ALONG_AN_AXIS = 64


def needs_padding(input: Any = None, weight: Any = None, bias: Any = None, **others: Any) -> bool:
    if not isinstance(weight, Tensor) or not weight.is_cuda or weight.ndim != 2 or others:
        return False
    outputs, inputs = weight.shape
    if outputs % _ALIGNED == 0 or inputs % _ALIGNED or min(outputs, inputs) < _FEWEST_ALONG_AN_AXIS:
        return False
    if torch_private.fx_tracing() or not (is_dense_float(input) and is_dense_float(weight)):
        return False
    if input.numel() * outputs < FEWEST_PRODUCTS or input.numel() < inputs * _FEWEST_ALONG_AN_AXIS:
        return False
    if input.shape[-1] != inputs or not (bias is None or (is_dense_float(bias) and bias.shape == (outputs,))):
        return False
    plain = map(torch_private.unwrapped, (input, weight))
    return computed_in(weight) in _HALF and torch_private.have_plain_memory(*plain)


def linear(chooser: Chooser, input: Any = None, weight: Any = None, bias: Any = None, **others: Any) -> Any:
    if not needs_padding(input, weight, bias, **others):
        return NotImplemented
    outputs, extra = len(weight), -len(weight) % _TILE
    chooser.note("linear", f"padded {outputs:,} outputs to {outputs + extra:,}, for the tensor cores")
    x, *parameters = to_autocast_dtype(input, weight, bias)
    padded: Any = [t if t is None else torch.cat((t, t.new_zeros(extra, *t.shape[1:]))) for t in parameters]
    # A slice's backward would fill the whole gradient with zeros first. That of `split` is one `cat`, whose
    # own backward is a view. The copy is for users' `view` calls.
    return F.linear(x, *padded).split([outputs, extra], -1)[0].clone(memory_format=torch.contiguous_format)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {F.linear: linear}
