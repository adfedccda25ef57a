"""Differentiate on behalf of a caller who may have turned gradients off."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from maml.functional.trees import map_tensors


@contextmanager
def recording() -> Iterator[None]:
    """Record a graph, also under the caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def recordable(tree: Any) -> Any:
    """Tensors made under `inference_mode` cannot be saved for a backward pass, but their copies can."""
    if type(tree) is dict and all(type(t) is Tensor and not t.is_inference() for t in tree.values()):
        return tree  # A model's hundreds of weights, for which the general walk is slow.
    return map_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor, tree)
