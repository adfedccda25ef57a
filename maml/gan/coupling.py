"""Notice the batch norms through which one call of a critic couples its samples.

Watching the call finds them behind any wrapper, and passes over those that are unused or in eval mode.
"""

from typing import Any

import torch
from torch import Tensor

from maml.observing import describe_layer, observing, running_modules
from maml.ops.norm.calls import BATCH_NORMS, BatchNormCall
from maml.torch_private import nodes_behind, unwrapped


def watching_coupling(points: Tensor, layers: list[str]) -> observing:
    """Within this, `layers` gains the name of each batch norm that takes statistics of what `points` gave."""

    def notice(func: Any, args: Any, kwargs: dict[str, Any]) -> None:
        if func is torch.batch_norm_stats:  # SyncBatchNorm's.
            call = BatchNormCall(args[0] if args else kwargs["input"], training=True)
        elif func in BATCH_NORMS or func is torch.native_batch_norm:
            call = BatchNormCall.parse(func, args, kwargs)
        else:
            return
        # Instance norm is often written as a batch norm of one long sample.
        if (
            call.training
            and min(call.input.shape[0], points.shape[0]) > 1
            and _depends_on(call.input, points)
        ):
            layers.append(_running_layer())

    return observing(notice)


def describe_coupling(layers: list[str]) -> str:
    return (
        f"The critic couples its samples through batch norm in {', '.join(dict.fromkeys(layers))}, so the "
        "penalty does not measure each sample's own gradient. Use layer norm, group norm or no norm there."
    )


def _depends_on(x: Tensor, leaf: Tensor) -> bool:
    x, leaf = unwrapped(x), unwrapped(leaf)
    return any(getattr(node, "variable", None) is leaf for node in nodes_behind([x]))


def _running_layer() -> str:
    """The innermost running module, by its name in the outermost one that the critic's call has reached."""
    modules = running_modules(until="maml.gan.penalty")
    if not modules:
        return "a call of batch_norm"
    layer = modules[0]
    names = (name for root in reversed(modules) for name, module in root.named_modules() if module is layer)
    return describe_layer(next(names), layer)
