"""Notice the batch norms through which one call of a critic couples its samples.

Watching the call finds them behind any wrapper, and passes over those that are unused or in eval mode.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

# In each of these, `training` is the sixth argument. The last is SyncBatchNorm's, which has none.
_BATCH_NORMS = frozenset((F.batch_norm, torch.batch_norm, torch.native_batch_norm, torch.batch_norm_stats))


class CouplingWatch(TorchFunctionMode):
    """Collects in `layers` the name of each batch norm that takes statistics of a function of `points`."""

    def __init__(self, points: Tensor) -> None:
        super().__init__()
        self.layers: list[str] = []
        self._points = points

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not is_dynamo_compiling() and func in _BATCH_NORMS:
            x = args[0] if args else kwargs["input"]
            training = args[5] if len(args) > 5 else kwargs.get("training", func is torch.batch_norm_stats)
            # Instance norm is often written as a batch norm of one long sample.
            if training and min(len(x), len(self._points)) > 1 and _depends_on(x, self._points):
                self.layers.append(_running_layer())
        return func(*args, **kwargs)


def describe_coupling(layers: list[str]) -> str:
    return (
        f"The critic couples its samples through batch norm in {', '.join(dict.fromkeys(layers))}, so the "
        "penalty does not measure each sample's own gradient. Use layer norm, group norm or no norm there."
    )


def _depends_on(x: Tensor, leaf: Tensor) -> bool:
    waiting: list[Any] = [x.grad_fn]
    seen = {None}
    while waiting:
        node = waiting.pop()
        if node not in seen:
            if getattr(node, "variable", None) is leaf:
                return True
            seen.add(node)
            waiting += [source for source, _ in node.next_functions]
    return False


def _running_layer() -> str:
    """The innermost running module, by its name in the outermost one that the critic's call has reached."""
    modules: list[nn.Module] = []
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__") != "maml.gan.penalty":
        owner = frame.f_locals.get("self")
        if isinstance(owner, nn.Module):
            modules.append(owner)
        frame = frame.f_back
    if not modules:
        return "a call of batch_norm"
    layer = modules[0]
    names = (name for root in reversed(modules) for name, module in root.named_modules() if module is layer)
    name, kind = next(names), type(layer).__name__
    return f"{name!r} ({kind})" if name else kind
