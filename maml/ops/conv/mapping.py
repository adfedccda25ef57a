"""`vmap` of a convolution as one ordinary convolution, so that a kernel is chosen for what really runs.

Two or all three of the input `x`, the weight `w` and the output `y` carry the mapped axis. It joins the
axis that those share: the samples, the input channels, the output channels, or else the groups.
"""

from collections.abc import Callable

from torch import Tensor

from maml.kernels.shape import ConvShape, Direction

# Each direction's two operands, then its result.
_ROLES: dict[Direction, str] = {"forward": "xwy", "input_gradient": "ywx", "weight_gradient": "xyw"}


def fold_mapped(
    run: Callable[[ConvShape, Direction, Tensor, Tensor], Tensor],
    shape: ConvShape,
    direction: Direction,
    operands: tuple[Tensor, Tensor],
    mapped_axes: tuple[int | None, int | None],
) -> tuple[Tensor, int]:
    """The result for operands with these mapped axes (None where there is none), and its mapped axis."""
    *roles, result_role = tuple(_ROLES[direction])
    mapped = {role: axis for role, axis in zip(roles, mapped_axes, strict=True) if axis is not None}
    tensors = dict(zip(roles, operands, strict=True))
    count = next(tensors[role].shape[axis] for role, axis in mapped.items())
    if count == 0:
        return (operands[0].sum() + operands[1].sum()).expand(0, *shape.sizes(direction)[2]), 0

    places = _places(shape, {*mapped, result_role})
    sizes = {"x": list(shape.input), "w": list(shape.weight), "y": list(shape.output)}
    for role, (axis, blocks) in places.items():
        sizes[role][axis] *= count
        if role in mapped:
            split = tensors[role].movedim(mapped[role], axis).unflatten(axis + 1, (blocks, -1))
            tensors[role] = split.transpose(axis, axis + 1).flatten(axis, axis + 2)
    folded = shape._replace(
        input=tuple(sizes["x"]),
        weight=tuple(sizes["w"]),
        output=tuple(sizes["y"]),
        groups=shape.groups * count if len(places) == 3 else shape.groups,
    )
    axis, blocks = places[result_role]
    result = run(folded, direction, *tensors.values()).unflatten(axis, (blocks, count, -1))
    result = result.transpose(axis, axis + 1).flatten(axis + 1, axis + 2)
    if axis == 0 or shape.channels_last:
        return result, axis
    # Each slice must be dense, as it would be unmapped, or the caller's `.view` may fail.
    return result.movedim(axis, 0).contiguous(), 0


def _places(shape: ConvShape, roles: set[str]) -> dict[str, tuple[int, int]]:
    """For each role, the axis that the mapped one joins, and the number of blocks that it goes inside."""
    if len(roles) == 3:
        return {"x": (1, 1), "w": (0, 1), "y": (1, 1)}
    if "w" not in roles:
        return {"x": (0, 1), "y": (0, 1)}
    (other,) = roles - {"w"}
    # A weight's first axis spans all groups, and its second is one group's.
    spans_groups = (other == "x") == shape.transposed
    return {other: (1, shape.groups), "w": (0, shape.groups) if spans_groups else (1, 1)}
