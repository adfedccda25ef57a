"""Keep `nn.RNNBase.flatten_parameters` away from fast weights.

On CUDA an RNN module calls that method whenever it finds other weights in place of its own, and many
models call it in `forward`. It moves every weight's storage into one new buffer: the fast weights that a
graph holds, and the module's frozen parameters with them. Under `torch.func` it fails sooner, when it asks
for their addresses.

A mode sees tensor calls and not a module's methods, so those addresses are the place to step in: the
method leaves weights alone if they share one.
"""

from typing import Any

from torch import Tensor, nn

from maml import torch_private
from maml.ops.context import Chooser


def data_ptr(chooser: Chooser, tensor: Tensor) -> Any:
    """One address for all weights, to that method alone, while the module holds fast weights."""
    module = torch_private.rnn_being_flattened()
    if module is None:
        return NotImplemented
    own = all(isinstance(weight, nn.Parameter) for weight in module.parameters())
    return NotImplemented if own and not torch_private.transforms_active() else 0
