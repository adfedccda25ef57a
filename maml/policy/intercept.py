"""Swap PyTorch's functions for our operators, in the current thread, while a policy is active."""

from typing import Any

from torch.overrides import TorchFunctionMode

from maml.ops.chooser import Chooser
from maml.ops.substitutes import SUBSTITUTES


class Interceptor(TorchFunctionMode):
    """Passes everything through while `chooser` is None: the stock route, or an inner policy rules."""

    def __init__(self) -> None:
        super().__init__()
        self.chooser: Chooser | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        substitute = SUBSTITUTES.get(func)
        if substitute is not None and self.chooser is not None:
            result = substitute(self.chooser, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return func(*args, **kwargs)
