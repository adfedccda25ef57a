"""Batches and outputs of any structure, and recording a graph of them whatever the caller's mode."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from maml.torch_private import tree_flatten, tree_map, tree_unflatten

_CONSTANTS = (type(None), bool, int, float, str)


def map_tensors(fn: Callable[..., Any], tree: Any, *others: Any) -> Any:
    """Apply `fn` to each tensor, with its counterparts in `others`; keep whatever else there is."""
    # PyTorch's general walk takes longer than a small model's layers, so the usual containers go round it.
    kind = type(tree)
    if isinstance(tree, Tensor):
        return fn(tree, *others)
    if kind in _CONSTANTS:
        return tree
    if not others and (kind is tuple or kind is list):
        return kind([map_tensors(fn, item) for item in tree])
    if not others and kind is dict:
        return {key: map_tensors(fn, item) for key, item in tree.items()}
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
    kind = type(tree)
    if isinstance(tree, Tensor) or kind in _CONSTANTS:
        return _leaf_signature(tree)  # type: ignore[no-any-return]
    if kind is tuple or kind is list:
        return (kind, *map(signature, tree))
    if kind is dict:
        return (kind, tuple(tree), *map(signature, tree.values()))
    leaves, structure = tree_flatten(tree)
    return (str(structure), *map(_leaf_signature, leaves))


def is_constant(leaf: Any) -> bool:
    return isinstance(leaf, _CONSTANTS)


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
    return map_tensors(lambda tensor: tensor.clone() if tensor.is_inference() else tensor, tree)
