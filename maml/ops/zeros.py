"""Notice a gradient of zeros, whose way back through a convolution need not be computed.

The second derivative of ReLU and its kin is such a tensor, and autograd sends it through the whole
network: a third of a gradient penalty's convolutions.
"""

import torch
from torch import Tensor

from maml import torch_private

_GLANCE = 1024
# Below this many elements, looking costs as much as the kernels.
_SMALLEST = 2048


def is_all_zero(gradient: Tensor) -> bool:
    """Only on a CPU, where looking stalls nothing, and only if no graph is being built."""
    if not gradient.is_cpu or gradient.numel() < _SMALLEST or torch.is_grad_enabled():
        return False
    if type(gradient) is not Tensor or torch_private.transformed():
        return False
    return not _glance(gradient).any() and not (gradient.amax() or gradient.amin())


def _glance(tensor: Tensor) -> Tensor:
    """Elements spread over the tensor's memory, which nearly always settle the question."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    step = extent // _GLANCE | 1  # Odd, so that it meets every channel.
    return tensor.as_strided(((extent - 1) // step + 1,), (step,))
