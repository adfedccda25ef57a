"""Hold Triton's attention against its definition in float64, on a GPU or under Triton's interpreter."""

import math
from unittest.mock import patch

import torch

from maml.kernels.shape import AttentionShape
from maml.kernels.triton import attention
from tests.support.triton_convolutions import among_nans

# Of the largest expected value. `out` and `dq` are given rounded, and so are the tiles of probabilities.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}
NAMES = ("q", "k", "v", "mask", "out", "lse", "g", "dq", "of_q", "of_k", "of_v")
LAYOUTS = {
    "contiguous": lambda t: t.contiguous(),
    "heads within tokens": lambda t: t.transpose(1, 2).contiguous().transpose(1, 2),
    "part of a projection": lambda t: torch.cat([t, t, t], -1)[..., : t.shape[-1]],
    "padded rows": lambda t: torch.cat([t, t[..., :1]], -1)[..., :-1],
    "transposed": lambda t: t.mT.contiguous().mT,
}


def shape_of(queries=20, keys=None, size=16, *, device="cuda", **changes):
    fields = (1, 1, 1, queries, keys or queries, size, size, None, "none", (), size**-0.5, torch.float32)
    return AttentionShape(*fields, torch.device(device))._replace(**changes)


def random_shape(random, dtype, mask, device):
    """Lengths often spill over a tile. Head sizes fill their padded width or leave much of it empty."""
    batch, key_heads, group = random.choice(
        ((1, 1, 1), (2, 1, 1), (1, 2, 1), (2, 1, 2), (1, 2, 2), (1, 1, 3))
    )
    tile = 32 if dtype == torch.float32 else 64
    queries, keys = (random.choice((1, 7, 16, tile, tile + 1, tile + 13)) for _ in range(2))
    keys, size = max(keys, 2), random.choice((1, 3, 8, 16, 24, 64, 80, 128))
    causal = random.choice((None, None, 0, keys - queries, random.randint(2 - queries, keys)))
    causal = 1 if queries == 1 and causal == 0 else causal  # One key alone would make most results zero.
    full = batch, key_heads * group, queries, keys
    mask_size = () if mask == "none" else (*(random.choice((1, n)) for n in full[:3]), keys)
    sizes = size, random.choice((size, size, 5, 32))
    scale = random.choice((1, 1, -0.5)) * size**-0.5
    rest = causal, mask, mask_size, scale, dtype, torch.device(device)
    return AttentionShape(batch, full[1], key_heads, queries, keys, *sizes, *rest)


def random_inputs(shape, seed=0):
    """What `twin` takes. A mask hides about a third of the scores."""
    generator = torch.Generator().manual_seed(seed)

    def noise(*size):
        return torch.randn(size, generator=generator).to(shape.dtype)

    rows, key_rows = (shape.batch, shape.heads, shape.queries), (shape.batch, shape.key_heads, shape.keys)
    sizes = {
        "q": (*rows, shape.head_size),
        "k": (*key_rows, shape.head_size),
        "v": (*key_rows, shape.value_size),
    }
    inputs = {prefix + name: noise(*size) for prefix in ("", "of_") for name, size in sizes.items()}
    inputs |= {"g": noise(*rows, shape.value_size), "mask": None}
    if shape.mask != "none":
        seen = noise(*shape.mask_size) > -0.5
        inputs["mask"] = seen if shape.mask == "bool" else noise(*seen.shape).masked_fill(~seen, -math.inf)
    return inputs


def twin(shape, inputs, empty_lse=-math.inf):
    """All of the kernel's operands by name, and the results that autograd gives for them."""
    leaves = q, k, v, g = [inputs[name].double().requires_grad_() for name in "qkvg"]
    keys, values = (t.repeat_interleave(shape.heads // shape.key_heads, 1) for t in (k, v))
    scores, mask = shape.scale * q @ keys.mT, inputs["mask"]
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if shape.mask == "bool" else scores + mask
    if shape.causal is not None:
        ahead = torch.arange(shape.keys) - torch.arange(shape.queries)[:, None]
        scores = scores.masked_fill(ahead > shape.causal, -math.inf)
    empty = scores.isneginf().all(-1, keepdim=True)
    out = (scores.masked_fill(empty, 0).softmax(-1) * ~empty) @ values
    first = torch.autograd.grad(out, (q, k, v), g, create_graph=True)
    cotangents = (inputs[f"of_{name}"] for name in "qkv")
    total = sum((d * u).sum() for d, u in zip(first, cotangents, strict=True) if u is not None)
    expected = torch.autograd.grad(total + 0 * sum(t.sum() for t in leaves), leaves)
    lse = scores.detach().logsumexp(-1).masked_fill(empty[..., 0], empty_lse).float()
    return inputs | {
        "out": out.detach().to(shape.dtype),
        "dq": first[0].detach().to(shape.dtype),
        "lse": lse,
    }, expected


def on_device(shape, operands, random=None):
    """Each operand in a layout of its own, with NaN around the numbers."""

    def moved(tensor):
        tensor = LAYOUTS[random.choice(list(LAYOUTS)) if random else "contiguous"](tensor.to(shape.device))
        return among_nans(tensor) if tensor.is_floating_point() else tensor

    return {name: None if operands[name] is None else moved(operands[name]) for name in NAMES}


def poisoned(shape, operands):
    """The kernels' results, in memory that held NaN."""

    def fill(tensor):
        return tensor.fill_(math.nan) if tensor.is_floating_point() else tensor

    def filling(name):
        empty = getattr(torch.Tensor, name)
        return patch.object(torch.Tensor, name, lambda *args, **kwargs: fill(empty(*args, **kwargs)))

    with filling("new_empty"), filling("new_empty_strided"):
        results = attention.run(shape, "second", *(operands[name] for name in NAMES))
    assert all(result.dtype == shape.dtype and result._base is None for result in results)
    return results


def assert_right(shape, results, expected, slack=1):
    for name, found, right in zip("qkvg", results, expected, strict=True):
        # Operands are of size one, so that is the scale of the terms that cancel in a small result.
        limit = slack * TOLERANCE[shape.dtype] * max(1, float(right.abs().max()))
        torch.testing.assert_close(
            found.cpu().double(), right, rtol=0, atol=limit, msg=f"{shape}, {name}: {{}}".format
        )


def check(shape, inputs=None, random=None, *, slack=1, empty_lse=-math.inf):
    operands, expected = twin(shape, inputs or random_inputs(shape), empty_lse)
    results = poisoned(shape, on_device(shape, operands, random))
    assert_right(shape, results, expected, slack)
    return results


def check_far_apart(device):
    """Each stride fits 32 bits, but the last offset along it does not. Little of the 4 GiB is touched."""
    shape = shape_of(3, device=device, batch=3, dtype=torch.float16, mask="additive", mask_size=(3, 1, 3, 3))
    operands, expected = twin(shape, random_inputs(shape))
    operands = on_device(shape, operands)
    memory = torch.empty(2**31 + 1024, dtype=torch.float16, device=device)
    for name, axis in (("q", 0), ("mask", 0), ("k", 2), ("g", 2), ("mask", 2), ("mask", 3)):
        strides = list(operands[name].stride())
        strides[axis] = 2**30 + 64
        spread = memory.as_strided(operands[name].shape, strides).copy_(operands[name])
        assert_right(shape, poisoned(shape, operands | {name: spread}), expected)
