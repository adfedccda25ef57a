"""Record a graph whatever the caller's grad mode."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from maml.trees import is_constant, map_tensors, signature, split_tensors, upload  # noqa: F401


@contextmanager
def recording() -> Iterator[None]:
    """Record a graph, also under the caller's `no_grad` or `inference_mode`."""
    with torch.inference_mode(False), torch.enable_grad():
        yield


def recordable(tree: Any) -> Any:
    """Tensors made under `inference_mode` cannot be saved for a backward pass, but their copies can."""
    return map_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor, tree)
