"""Normalise the queries by the statistics of the support set, which stay differentiable."""

import operator
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from maml.errors import UserError
from maml.ops.batch_norm import normalize_by
from maml.ops.channelwise import other_axes, wide_dtype
from maml.ops.norm_calls import BATCH_NORM_ARGUMENTS
from maml.policy import recomputation

_ARGUMENTS = {
    F.batch_norm: ("input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"),
    torch.batch_norm: BATCH_NORM_ARGUMENTS,
}


def _by_batch_statistics(func: Any, args: Any, kwargs: Any) -> dict[str, Any] | None:
    """The arguments of such a call."""
    if func not in _ARGUMENTS:
        return None
    named = dict(zip(_ARGUMENTS[func], args, strict=False)) | kwargs
    return named if named.get("training") else None


class SupportStatistics(TorchFunctionMode):
    """Calls are matched by their order, so functional ones and layers that are used twice work too."""

    def __init__(self) -> None:
        super().__init__()
        self._statistics: list[tuple[Tensor, Tensor]] = []
        self._recording = True

    @contextmanager
    def after(self, run_support: Callable[[], object]) -> Iterator[None]:
        recomputation.enter(_refuse_checkpoint)
        try:
            with self:
                run_support()
                self._recording = False
                yield
        finally:
            recomputation.leave()
        if self._statistics:
            raise _other_layers()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        named = _by_batch_statistics(func, args, kwargs)
        if named is None:
            return func(*args, **kwargs)
        x, scale, shift = named["input"], named.get("weight"), named.get("bias")
        if self._recording:
            var, mean = torch.var_mean(x.to(wide_dtype(x)), other_axes(x), correction=0)
            self._statistics.append((var, mean))
        elif self._statistics and len(self._statistics[0][0]) == x.shape[1]:
            var, mean = self._statistics.pop(0)
        else:
            raise _other_layers()
        return normalize_by(x, mean, var, scale, shift, named.get("eps", 1e-5))


class RefusingBatchStatistics(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if _by_batch_statistics(func, args, kwargs) is not None:
            raise UserError(
                "batch_norm=running keeps statistics for BatchNorm layers, but the model also calls "
                "batch_norm itself, which would mix the queries. Use batch_norm=support."
            )
        return func(*args, **kwargs)


def _other_layers() -> UserError:
    return UserError("batch_norm=support needs the queries to pass the same norms as the support set.")


def _refuse_checkpoint(reentrant: Any) -> recomputation.Replay:
    if torch.is_grad_enabled():
        raise UserError(
            "batch_norm=support cannot be trained with activation checkpointing, whose second pass would "
            "use the queries' own statistics. Turn the checkpointing off."
        )
    return operator.call
