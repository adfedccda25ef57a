"""Scatters whose derivatives are wrong in stock PyTorch."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from maml.ops.chooser import Chooser
from maml.ops.substitution import (
    WRITTEN_OUT,
    every_spelling,
    gradient_possible,
    in_forward_mode,
    is_dense,
    with_usual_names,
)


@with_usual_names
def as_strided_scatter(
    chooser: Chooser, input: Tensor, src: Tensor, size: Any, stride: Any, storage_offset: int | None = None
) -> Any:
    """Stock PyTorch gives `input` the gradient of the entries that were overwritten, not of the others."""
    if not is_dense(input) or not gradient_possible(input) or src.shape != tuple(size):
        return NotImplemented
    if not input.is_contiguous() or input.storage_offset():
        remark = (
            "PyTorch's gradient for its input is wrong. Pass a contiguous clone, for which it is replaced"
        )
        chooser.note("as_strided_scatter", remark, warn=True)
        return NotImplemented
    chooser.note("as_strided_scatter", WRITTEN_OUT)
    result = input.clone()
    result.as_strided(size, stride, storage_offset).copy_(src)
    return result


def scatter_reduce(chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    if in_forward_mode() and kwargs.get("reduce", args[4] if len(args) > 4 else None) == "prod":
        remark = 'PyTorch drops the tangent of "prod", so forward mode through it is wrong. Use reverse mode'
        chooser.note("scatter_reduce", remark, warn=True)
    return NotImplemented


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(every_spelling("as_strided_scatter"), as_strided_scatter),
    **dict.fromkeys(every_spelling("scatter_reduce"), scatter_reduce),
}
