"""Batches and outputs of any structure, and recording a graph of them whatever the caller's mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from maml.torch_private import tree_flatten, tree_map, tree_unflatten


def map_tensors(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `fn` to each tensor, with its counterparts in `others`; keep whatever else there is."""
    return tree_map(lambda leaf, *rest: fn(leaf, *rest) if isinstance(leaf, Tensor) else leaf, tree, *others)


def split_tensors(tree: Any) -> tuple[list[Tensor], Callable[[list[Tensor]], Any]]:
    """The tensors in `tree`, and a function that builds the same tree around other tensors."""
    leaves, structure = tree_flatten(tree)
    rest = [(True, None) if isinstance(leaf, Tensor) else (False, leaf) for leaf in leaves]

    def rebuild(tensors: list[Tensor]) -> Any:
        supply = iter(tensors)
        return tree_unflatten([next(supply) if is_tensor else leaf for is_tensor, leaf in rest], structure)

    return [leaf for leaf in leaves if isinstance(leaf, Tensor)], rebuild


def signature(tree: Any) -> tuple[Any, ...]:
    """Hashable, and equal for trees that differ only in their tensors' values."""
    leaves, structure = tree_flatten(tree)
    return (str(structure), *map(_leaf_signature, leaves))


def is_constant(leaf: Any) -> bool:
    return leaf is None or isinstance(leaf, (bool, int, float, str))


def _leaf_signature(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.dtype, leaf.device
    return type(leaf), leaf if is_constant(leaf) else id(leaf)


def upload(tree: Any, device: torch.device) -> Any:
    """`tree` on `device`. From pinned memory a GPU copies in its own time, and the host need not wait."""

    def move(tensor: Tensor) -> Tensor:
        if device.type == "cuda" and tensor.is_cpu:
            return tensor.contiguous().pin_memory().to(device, non_blocking=True)
        return tensor.to(device)

    return map_tensors(move, tree)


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
