"""What Triton's convolutions compile to, how often, and what they refuse. None of it needs a GPU."""

import os
import re
import subprocess
import sys
from itertools import product

import pytest
import torch

from maml.kernels import kernel
from maml.kernels.routes import kernels_for
from maml.kernels.shape import DIRECTIONS, ConvShape
from maml.kernels.triton import convolution, launch
from tests.support.triton_compiling import GRID_LIMITS, SMALL_SHARED_MEMORY, compiling, products

# Channels in and out, and an image's side. Together they reach every tile.
FIRST, SMALL, MIDDLE, LARGE = (3, 64, 28), (64, 64, 7), (48, 64, 20), (128, 128, 16)
CAPABILITIES = (80, 90)


def layer(ins, outs, side, *, images=5, tasks=4, stride=1, last=True, dtype=torch.float32, device="meta"):
    made = (side - 1) // stride + 1
    sizes = (images, tasks * ins, side, side), (tasks * outs, ins, 3, 3), (images, tasks * outs, made, made)
    return ConvShape(*sizes, (stride,) * 2, (1, 1), (1, 1), tasks, False, last, dtype, torch.device(device))


def run(shape, *, pairs=False, directions=DIRECTIONS):
    x, w, y = map(shape.empty, shape[:3])
    operands = {"forward": (x, w), "input_gradient": (y, w), "weight_gradient": (x, y)}
    for direction in directions:
        bias = x.new_empty(shape.output[1]) if direction == "forward" else None
        convolution.convolve(shape, direction, *operands[direction], bias, *operands[direction] * pairs)


def assert_fits_and_has_no_atomics(builds):
    for build in builds:
        assert build.metadata.shared <= SMALL_SHARED_MEMORY, build
        assert not re.search(r"\s(atom|red)\.", build.asm["ptx"]), build


@pytest.fixture(autouse=True)
def allow(monkeypatch):
    """Sets what convolutions and matrix products may round to."""

    def allow(convolutions, matrices="ieee"):
        monkeypatch.setattr(launch, "float32_precisions", lambda device: (convolutions, matrices))

    allow("ieee")
    return allow


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_every_tile_compiles_and_splits_float32(capability):
    with compiling(capability) as builds:
        run(layer(*FIRST, stride=2, last=False))
        for sizes in (SMALL, MIDDLE, LARGE):
            run(layer(*sizes))
    assert_fits_and_has_no_atomics(builds)
    for build in builds:
        assert set(products(build)) == {"tf32"}
        assert "cvt.rna.tf32.f32" in build.asm["ptx"]  # It parts a number into its high and low bits.


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize(
    ("dtype", "name"), [(torch.bfloat16, "bf16"), (torch.float16, "f16"), (torch.float64, "f64")]
)
def test_other_dtypes_compile_with_the_largest_tile(dtype, name, capability):
    with compiling(capability) as builds:
        run(layer(*LARGE, dtype=dtype), directions=("forward", "weight_gradient"))
    assert_fits_and_has_no_atomics(builds)
    assert all(set(products(build)) == {name} for build in builds)


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_pairs_and_64_bit_offsets_compile(capability):
    with compiling(capability) as builds:
        run(layer(*SMALL, stride=2, images=2**20), pairs=True)
    assert [(build.constants["WIDE"], len(build.grids)) for build in builds] == [(True, 1)] * 3
    assert_fits_and_has_no_atomics(builds)


@pytest.mark.slow
@pytest.mark.parametrize("capability", CAPABILITIES)
def test_tf32_takes_a_third_of_the_products(capability, allow):
    with compiling(capability) as builds:
        for precision in ("ieee", "tf32"):
            allow(precision)
            run(layer(*SMALL))
    assert_fits_and_has_no_atomics(builds)
    for exact, rounded in zip(builds[:3], builds[3:], strict=True):
        assert len(products(exact)) == 3 * len(products(rounded)) > 0
        assert "cp.async.cg" in exact.asm["ptx"]  # Channels-last operands are loaded 16 bytes at a time.


@pytest.mark.parametrize(("convolutions", "matrices"), list(product(("ieee", "tf32"), repeat=2)))
def test_only_the_flag_for_convolutions_allows_tf32(convolutions, matrices, allow):
    allow(convolutions, matrices)
    with compiling(90) as builds:
        run(layer(*SMALL))
    expected = "tf32" if convolutions == "tf32" else "tf32x3"
    assert [build.constants["PRECISION"] for build in builds] == [expected] * 3
    assert launch.describe(layer(*SMALL)) == f"Triton, {expected}"


@pytest.mark.parametrize("last", [True, False])
@pytest.mark.parametrize("sizes", [(1, 1, 5), (1, 64, 28), (3, 6, 7), (8, 24, 1), SMALL, LARGE], ids=str)
def test_the_number_of_images_or_tasks_causes_no_build(sizes, last):
    with compiling(90) as builds:
        for images, tasks in ((1, 1), (5, 1), (1, 2), (16, 3), (75, 16), (400, 32)):
            run(layer(*sizes, images=images, tasks=tasks, last=last, dtype=torch.bfloat16))
    assert [len(build.grids) for build in builds] == [6] * 3


def test_many_groups_pass_no_limit_of_the_grid():
    shape = layer(1, 1, 8, tasks=70_000, stride=2)
    assert convolution.takes(shape._replace(device=torch.device("cuda")))
    with compiling(90) as builds:
        run(shape)
    for build in builds:
        assert 70_000 <= build.grids[0][0] <= GRID_LIMITS[0]
        assert len(build.grids[0]) == 1


def test_a_result_alone_can_call_for_64_bit_offsets():
    with compiling(90) as builds:
        for images in (2**15 - 2, 2**15 + 1):
            run(layer(1, 64, 32, images=images, tasks=1), directions=["forward"])
    assert [build.constants["WIDE"] for build in builds] == [False, True]


def test_what_the_kernels_do_not_take_stays_with_the_others():
    def offered(shape):
        return "triton" in [kernel.name for kernel in kernels_for(shape)]

    taken = layer(*SMALL, device="cuda")
    deeper = {name: (*getattr(taken, name), 1) for name in ConvShape._fields[:6]}
    assert offered(taken)
    assert not offered(layer(*SMALL, device="cpu"))
    assert not offered(taken._replace(**deeper))
    assert not offered(taken._replace(dtype=torch.complex64))
    assert not offered(layer(*SMALL, images=0, device="cuda"))
    assert not offered(layer(1, 1, 2**16, images=1, tasks=1, device="cuda"))
    assert not offered(layer(1, 1, 2, tasks=2**30, stride=2, device="cuda"))


@pytest.mark.parametrize("wrong", [lambda w: w[1:], lambda w: w.half()], ids=["size", "dtype"])
def test_an_operand_that_is_not_as_the_shape_says_is_refused(wrong):
    shape = layer(*SMALL)
    x, w = shape.empty(shape.input), shape.empty(shape.weight)
    with pytest.raises(ValueError, match=r"needs a torch\.float32 tensor of size \(256, 64, 3, 3\)"):
        convolution.convolve(shape, "forward", x, w, None, x, wrong(w))


def test_only_the_first_launch_of_a_build_is_off_the_clock(monkeypatch):
    now, builds = [0.0], iter(["first", "first", "second"])

    def one_second(*args):
        now[0] += 1
        return next(builds)

    for module in (kernel, launch):
        monkeypatch.setattr(module, "perf_counter", lambda: now[0])
    monkeypatch.setattr(kernel, "_local", kernel._Local())
    monkeypatch.setattr(launch, "_launched", set())
    monkeypatch.setattr(launch, "_jitted", lambda module, name: {(1,): one_second})
    readings = []
    for _ in range(3):
        launch.launch("probe", "store_one", torch.device("cpu"), (1,))
        readings.append(kernel.clock())
    assert readings == [0, 1, 1]


@pytest.mark.slow
def test_offsets_beyond_32_bits_under_the_interpreter():
    """On the CPU, where memory that is never touched costs nothing."""
    code = (
        "from tests.support import triton_convolutions, triton_interpreter\n"
        "triton_interpreter.mend_interpreter()\n"
        "triton_convolutions.check_far_apart('cpu')"
    )
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)
