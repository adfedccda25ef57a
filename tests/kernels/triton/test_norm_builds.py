"""Triton's batch norm, compiled for cards that are not there."""

import pytest
import torch

from maml.kernels.shape import NormShape
from maml.kernels.triton import norm
from tests.support.triton_compiling import GRID_LIMITS, SMALL_SHARED_MEMORY, compiling


def shape_of(size, window=(2, 2), dtype=torch.float32, slope=0, device="meta"):
    return NormShape(size, window, slope, 1e-5, dtype, torch.device(device))


def launch_all(shape):
    x = torch.empty(shape.size, dtype=shape.dtype, device="meta", memory_format=torch.channels_last)
    scale = x.new_empty(shape.size[1], dtype=torch.promote_types(shape.dtype, torch.float32))
    y, table = norm.forward(shape, x, scale, scale)
    norm.gradient(shape, x, table, y, False)
    sums = norm.gradient(shape, x, table, y, True)[3]
    norm.second(shape, x, table, y, sums, x, scale, scale)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "shape"),
    [
        (90, shape_of((5, 64, 7, 7))),
        (80, shape_of((5, 64, 7, 7), (1, 1), torch.bfloat16, 0.2)),
        (80, shape_of((5, 3, 7, 7), (1, 2), torch.float64, 1)),
    ],
    ids=str,
)
def test_every_direction_compiles(capability, shape):
    with compiling(capability) as builds:
        launch_all(shape)
    assert [build.name for build in builds] == ["forward", "gradient", "second"]
    for build in builds:
        ptx = build.asm["ptx"]
        assert build.metadata.shared <= SMALL_SHARED_MEMORY
        assert "atom." not in ptx
        assert ("ld.global.v" in ptx) == (shape.size[1] % 4 == 0)
        assert ("fma.rn.f64" if shape.dtype == torch.float64 else "fma.rn.f32") in ptx
        # An offset that had been worked out in 32 bits would be added to its pointer as such.
        offsets = [line for line in build.asm["ttir"].splitlines() if "tt.addptr" in line]
        tile = f"tensor<{build.constants['BP']}x{build.constants['BC']}x"
        assert any(f"{tile}i64>" in line for line in offsets)
        assert not any(f"{tile}i32>" in line for line in offsets)


@pytest.mark.parametrize("window", [(1, 1), (2, 2)])
def test_other_numbers_of_images_and_tasks_need_no_new_build(window):
    with compiling(90) as builds:
        for images, tasks in [(1, 1), (5, 3), (16, 4), (100, 32), (2**20, 64), (1, 2**22)]:
            launch_all(shape_of((images, 20 * tasks, 4, 4), window))
    assert len(builds) == 3
    for grid in (grid for build in builds for grid in build.grids):
        assert all(0 < size <= limit for size, limit in zip(grid, GRID_LIMITS, strict=False))


@pytest.mark.parametrize(("images", "launches"), [(4, 1), (5, 2)])
def test_one_tile_takes_one_launch(images, launches):
    with compiling(90) as builds:
        launch_all(shape_of((images, 64, 4, 4)))
    assert len(builds[0].grids) == launches


@pytest.mark.parametrize("wrong", [lambda t: t[1:], torch.Tensor.half], ids=["size", "dtype"])
@pytest.mark.parametrize("name", ["x", "g"])
def test_a_saved_tensor_that_has_changed_is_refused(name, wrong):
    shape = shape_of((5, 8, 4, 4))
    saved = {"x": torch.empty(shape.size, device="meta"), "g": torch.empty(shape.pooled, device="meta")}
    v, table = saved["x"], torch.empty(6, 8, device="meta")
    saved[name] = wrong(saved[name])
    with compiling(90) as builds:
        with pytest.raises(RuntimeError, match="changed between the forward and backward pass"):
            norm.gradient(shape, saved["x"], table, saved["g"], True)
        with pytest.raises(RuntimeError, match="changed between the forward and backward pass"):
            norm.second(shape, saved["x"], table, saved["g"], table[:2].flatten(), v, table[0], table[1])
    assert not builds


def test_what_does_not_fit_is_left_to_the_plain_form():
    assert norm.takes(shape_of((2**20, 4096, 32, 32), device="cuda"))
    assert not norm.takes(shape_of((2**21, 2, 32, 32), device="cuda"))
    assert not norm.takes(shape_of((2, 2, 32, 32), (5, 5), device="cuda"))
    assert not norm.takes(shape_of((2, 2, 32, 32), device="cpu"))
