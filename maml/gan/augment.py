"""Differentiable augmentation (Zhao et al. 2020): colour, a shift and a cut-out.

The critic sees every image through it, real or generated, so the generator does not learn to imitate it. The
random numbers come in as a tensor, so that a compiled step gets new ones in each replay.
"""

import torch
from torch import Tensor

#: Uniform numbers for one image: three for its colour, and two each for its shift and its cut-out.
DRAWS = 7


def augment(images: Tensor, draws: Tensor) -> Tensor:
    """`images` lie in [-1, 1], and `draws` has a row for each. What is cut or shifted in is grey."""
    brightness, saturation, contrast = draws[:, :3, None, None, None].to(images.dtype).unbind(1)
    images = images + (brightness - 0.5)
    grey = images.mean(dim=1, keepdim=True)
    images = grey + (images - grey) * (2 * saturation)
    mean = images.mean(dim=(1, 2, 3), keepdim=True)
    images = mean + (images - mean) * (contrast + 0.5)
    (rows, has_row, in_rows), (columns, has_column, in_columns) = (
        _along(images.shape[2 + axis], draws[:, 3 + axis, None], draws[:, 5 + axis, None]) for axis in (0, 1)
    )
    images = images.gather(2, rows[:, None, :, None].expand_as(images))
    images = images.gather(3, columns[:, None, None, :].expand_as(images))
    shown = has_row[:, :, None] & has_column[:, None, :] & ~(in_rows[:, :, None] & in_columns[:, None, :])
    return images * shown[:, None]


def _along(side: int, shift: Tensor, cut: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """For each pixel of one axis: its source, whether that is in the image, and whether it is cut."""
    places, reach, half = torch.arange(side, device=shift.device), (side + 4) // 8, (side + 1) // 2
    sources = places + (shift * (2 * reach + 1)).long() - reach
    start = (cut * (side + 1 - half % 2)).long() - half // 2
    inside = (sources >= 0) & (sources < side)
    return sources.clamp(0, side - 1), inside, (places >= start) & (places < start + half)
