"""Forward mode twice through a user's Function.

PyTorch turns tangents off while it runs a Function's `jvp`, also those of an enclosing `torch.func.jvp`.
The second derivative then lacks every term that passes through it.
"""

from typing import Any

from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from maml import torch_private
from maml.ops.context import Chooser
from maml.torch_private import transform_kinds
from maml.trees import tree_map


def with_outer_tangents(chooser: Chooser, function: Any) -> Any:
    """`function`, or a subclass whose `jvp` an enclosing `jvp` can differentiate."""
    if not torch_private.forward_mode_active() or function.__module__.startswith("maml."):
        return function
    kinds = transform_kinds()
    if kinds.count("Jvp") < 2:
        return function
    chooser.note(f"autograd Function {function.__name__}", "its jvp ran with the outer tangents on")

    def jvp(ctx: Any, *tangents: Any) -> Any:
        with torch_private.forward_mode_on():
            results = function.jvp(ctx, *tangents)
            # The saved tensors have tangents at this very level too, which must not come along.
            return tree_map(_without_own_tangent, results)

    attributes = {"jvp": staticmethod(jvp), "__module__": function.__module__}
    return type(function)(function.__name__, (function,), attributes)


def _without_own_tangent(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    level = torch_private.vmap_level()
    if level is None:
        return unpack_dual(value).primal
    # Under a generated `vmap` rule, which has no rule for `unpack_dual`.
    whole, axis = torch_private.unwrap_batched(value, level)
    with torch_private.outside_transform():
        primal = _without_own_tangent(whole)
    return primal if axis is None else torch_private.wrap_batched(primal, axis, level)
