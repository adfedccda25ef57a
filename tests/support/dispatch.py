"""See which ATen operators really ran."""

import re
from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from maml.ops.norm.channelwise import has_fused_kernels


class Call(NamedTuple):
    name: str
    args: tuple


class Recorder(TorchDispatchMode):
    """Records every operator below autograd, also in the backward pass."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __enter__(self):
        super().__enter__()
        has_fused_kernels(torch.device("cpu"))  # Under a new kind of mode it tries a norm, once.
        self.calls.clear()
        return self

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # Otherwise the first call imports the compiler, which takes seconds.

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.calls.append(Call(func.overloadpacket.__name__, args))
        return func(*args, **(kwargs or {}))

    def names(self):
        return [call.name for call in self.calls]

    def convolutions(self):
        return [call for call in self.calls if "conv" in call.name]

    def filters(self):
        """The size of the filter in each convolution call."""
        return [tuple(args[2 if "backward" in name else 1].shape) for name, args in self.convolutions()]


def onednn_convolutions(function, capfd):
    """The kind of each convolution that oneDNN's own log shows for `function`, such as "backward_data"."""
    capfd.readouterr()
    with torch.backends.mkldnn.verbose(torch.backends.mkldnn.VERBOSE_ON):
        function()
    return re.findall(r",exec,cpu,(?:de)?convolution,[^,]*,(forward|backward_\w+)", capfd.readouterr().out)


def has_onednn():
    return torch.backends.mkldnn.is_available()
