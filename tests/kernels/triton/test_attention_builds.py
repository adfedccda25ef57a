"""What Triton's attention compiles to, how often, and what it refuses. None of it needs a GPU."""

import os
import re
import subprocess
import sys

import pytest
import torch

from maml.kernels.refusals import Refusal, classify
from maml.kernels.routes import kernels_for
from maml.kernels.triton import attention, launch
from tests.support.triton_attention import LAYOUTS, NAMES, shape_of
from tests.support.triton_compiling import SMALL_SHARED_MEMORY, compiling, products, triton

SHARED_MEMORY = {80: SMALL_SHARED_MEMORY, 90: 227 * 1024}  # Consumer cards get the code of 8.0.
BF16, FLOAT16, FLOAT32 = torch.bfloat16, torch.float16, torch.float32


def operands_of(shape, layout="contiguous"):
    def empty(size, dtypes):
        dtype = shape.dtype if shape.dtype in dtypes else dtypes[0]
        return LAYOUTS[layout](torch.empty(size, dtype=dtype, device="meta"))

    return {
        name: empty(size, dtypes) if dtypes else None for name, size, dtypes in attention._expected(shape)
    }


def run(shape, layout="contiguous", **changes):
    operands = operands_of(shape, layout) | changes
    return attention.run(shape._replace(device=torch.device("meta")), "second", *(operands[n] for n in NAMES))


def dense(mask, queries=256, keys=256):
    return {"queries": queries, "keys": keys, "mask": mask, "mask_size": (1, 1, queries, keys)}


@pytest.fixture(autouse=True)
def allow(monkeypatch):
    """Sets what convolutions and matrix products may round to."""

    def allow(convolutions, matrices):
        monkeypatch.setattr(launch, "float32_precisions", lambda device: (convolutions, matrices))

    allow("ieee", "ieee")
    return allow


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capability", "shape"),
    [
        # Each tile at its widest, where a dense mask also takes shared memory.
        (80, shape_of(size=128, dtype=BF16, **dense("additive"))),
        (80, shape_of(size=64, dtype=FLOAT16, heads=2, causal=3, **dense("bool", 2**16, 2**16))),
        (80, shape_of(256, size=128, causal=0)),
        (90, shape_of(256, size=64, mask="additive", mask_size=(1, 1, 1, 256))),
        (90, shape_of(197, size=72, value_size=128, dtype=BF16, causal=0)),
        (90, shape_of(size=1, dtype=FLOAT16, **dense("bool", 1, 1))),
    ],
    ids=str,
)
def test_every_tile_compiles_and_fits(capability, shape):
    with compiling(capability) as builds:
        run(shape, "heads within tokens")
    assert [build.name for build in builds] == ["by_queries", "by_keys"]
    for build in builds:
        ptx = build.asm["ptx"]
        assert build.metadata.shared <= SHARED_MEMORY[capability]
        assert not re.search(r"\s(atom|red)\.", ptx)
        assert set(products(build)) == {{BF16: "bf16", FLOAT16: "f16", FLOAT32: "tf32"}[shape.dtype]}
        dots = [line for line in build.asm["ttir"].splitlines() if "tt.dot " in line]
        assert {"inputPrecision = tf32x3" in line for line in dots} == {shape.dtype == FLOAT32}
        assert ("ld.global.v4" in ptx) == (shape.head_size > 1)


@pytest.mark.parametrize("convolutions", ["ieee", "tf32"])
@pytest.mark.parametrize(("matrices", "expected"), [("ieee", "tf32x3"), ("tf32", "tf32")])
def test_only_the_flag_for_matrix_products_allows_tf32(convolutions, matrices, expected, allow):
    allow(convolutions, matrices)
    with compiling(90) as builds:
        run(shape_of())
    assert [build.constants["PRECISION"] for build in builds] == [expected] * 2
    assert launch.describe(shape_of()) == f"Triton, {expected}"


@pytest.mark.parametrize("size", [3, 24, 64])
def test_batches_heads_layouts_and_missing_cotangents_cause_no_build(size):
    with compiling(90) as builds:
        for layout, batch, heads in zip(LAYOUTS, (1, 2, 16, 3, 5), (1, 16, 3, 1, 2), strict=True):
            shape = shape_of(20 + batch, size=size, batch=batch, heads=heads, key_heads=heads, causal=batch)
            run(shape, layout)
        run(shape, of_q=None, of_v=None)
    assert [len(build.grids) for build in builds] == [6, 6]


def test_a_models_layout_is_neither_copied_nor_changed(monkeypatch):
    launched = []
    monkeypatch.setattr(launch, "launch", lambda *args, **options: launched.extend(map(id, args)))
    shape = shape_of(batch=2, heads=3, key_heads=3)
    projected = torch.empty(2, 20, 3, 3, 16, device="meta").permute(2, 0, 3, 1, 4)
    given = dict(zip("qkv", projected, strict=True))
    results = run(shape, **given)
    assert all(id(tensor) in launched for tensor in (*given.values(), *results))
    assert [result.transpose(1, 2).is_contiguous() for result in results] == [True, True, True, False]


def test_many_heads_pass_no_limit_of_the_grid():
    shape = shape_of(40, batch=70_000, heads=70_000 // 16, key_heads=1)
    assert attention.takes(shape)
    with compiling(90) as builds:
        run(shape)
    assert [build.grids for build in builds] == [[(2 * shape.batch * shape.heads,)], [(2 * shape.batch,)]]


@pytest.mark.parametrize(
    ("shape", "wide"),
    [
        (shape_of(2**10, batch=2**20), False),
        (shape_of(**dense("bool", 2**15, 2**15)), False),
        (shape_of(**dense("bool", 2**15, 2**16)), True),
        (shape_of(4, 2**27 + 1), True),
    ],
    ids=str,
)
def test_only_a_large_head_or_mask_calls_for_64_bit_indices(shape, wide):
    with compiling(90) as builds:
        run(shape)
    assert [build.constants["WIDE"] for build in builds] == [wide] * 2


def test_what_the_kernels_do_not_take_stays_with_the_plain_form():
    def offered(**changes):
        return "triton" in [kernel.name for kernel in kernels_for(shape_of(**changes))]

    assert offered(size=128, value_size=1)
    assert not offered(device="cpu")
    assert not offered(dtype=torch.float64)
    assert not offered(size=129)
    assert not offered(value_size=129)
    assert not offered(batch=0)
    assert not offered(keys=2**29)
    assert not offered(batch=2**31)


@pytest.mark.parametrize(
    ("name", "wrong"),
    [
        ("of_k", lambda t: t[:, :, 1:]),
        ("lse", torch.Tensor.half),
        ("mask", torch.Tensor.float),
        ("mask", lambda t: None),
    ],
)
def test_an_operand_that_is_not_as_the_shape_says_is_refused(name, wrong):
    shape = shape_of(**dense("bool"))
    with pytest.raises(ValueError, match=f"needs a torch.* as {name}, but got"):
        run(shape, **{name: wrong(operands_of(shape)[name])})


def test_too_little_shared_memory_is_a_refusal(monkeypatch):
    def too_large(*args, **options):
        raise triton.OutOfResources(SMALL_SHARED_MEMORY + 1024, SMALL_SHARED_MEMORY, "shared memory")

    monkeypatch.setattr(launch, "_jitted", lambda module, name: {(1,): too_large})
    with pytest.raises(RuntimeError, match="shared memory") as raised:
        run(shape_of())
    assert classify(raised.value, torch.device("cpu")) is Refusal.UNSUPPORTED


@pytest.mark.slow
def test_offsets_beyond_32_bits_under_the_interpreter():
    """On the CPU, where memory that is never touched costs nothing."""
    code = (
        "from tests.support import triton_attention, triton_interpreter\n"
        "triton_interpreter.mend_interpreter()\n"
        "triton_attention.check_far_apart('cpu')"
    )
    subprocess.run([sys.executable, "-c", code], env={**os.environ, "TRITON_INTERPRET": "1"}, check=True)
