"""The forward pass and the first derivative on the vendor's fused kernel: which one, and on what operands."""

import math
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.backends import cuda

from maml import torch_private
from maml.errors import first_sentence
from maml.kernels.comparison import Fault, Results, Tolerance, compare, compare_once
from maml.kernels.refusals import is_healthy, is_out_of_memory
from maml.kernels.settings import read_settings
from maml.kernels.shape import AttentionShape
from maml.ops.attention import closed_form
from maml.torch_private import (
    CPU_ATTENTION,
    CUDNN_ATTENTION,
    EFFICIENT_ATTENTION,
    FLASH_ATTENTION,
    FusedAttention,
)

# CUDA's limit for the axes of a grid along which the kernels lay out examples and heads.
_MOST_HEADS = 65535
# On a GPU, each row must start at a multiple of 16 bytes.
_ALIGNMENT = 8
_WIDEST_FLASH_HEAD = 128
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 2e-3}
# These are facts about the machine, so all policies share them.
_faults: dict[Any, Fault | None] = {}
_refusals: dict[tuple[str, AttentionShape], str] = {}


class Choice(NamedTuple):
    kernel: FusedAttention | None
    #: Why each kernel before it was passed over, and whether its values were wrong.
    faults: tuple[tuple[str, bool], ...]


def choose(shape: AttentionShape, mask: Tensor | None) -> Choice:
    """The first kernel that takes the shape and has passed its comparison, if there is one."""
    # A narrower mask would be rounded.
    if mask is not None and mask.element_size() > shape.dtype.itemsize:
        return Choice(None, ())
    faults: list[tuple[str, bool]] = []
    for kernel, trial in _candidates(shape, _flags(shape.device)):
        if fault := compare_once(_faults, (kernel.name, trial), partial(_compare, kernel, trial)):
            faults.append((f"{kernel.name} {fault.words}", fault.wrong))
        elif refusal := _refusals.get((kernel.name, shape)):
            faults.append((refusal, False))
        else:
            return Choice(kernel, tuple(faults))
    return Choice(None, tuple(faults))


def attempt(
    direction: Callable[..., Any], kernel: FusedAttention, shape: AttentionShape, *tensors: Any
) -> Any:
    """The results of `forward` or `gradient`, or else the words in which the kernel refused."""
    try:
        return torch_private.as_one_step(direction, kernel, shape, *tensors)
    except RuntimeError as error:
        if is_out_of_memory(error) or not is_healthy(shape.device):
            raise
        words = _refusals[kernel.name, shape] = f"{kernel.name} refused ({first_sentence(error)})"
        return words


def _flags(device: torch.device) -> tuple[bool, ...]:
    """Whether the flash, the memory-efficient and cuDNN's kernel may run."""
    # A GPU's kernels sum their gradients in a fixed order only if nothing less would be allowed.
    if device.type == "cuda" and read_settings(device).deterministic:
        strict = torch.are_deterministic_algorithms_enabled()
        if not strict or torch.is_deterministic_algorithms_warn_only_enabled():
            return False, False, False
        return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), False
    return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.cudnn_sdp_enabled()


@lru_cache(maxsize=4096)
def _candidates(
    shape: AttentionShape, flags: tuple[bool, ...]
) -> list[tuple[FusedAttention, AttentionShape]]:
    """The kernels to try in turn, each with the shape on which it is compared."""
    # The kernels know only the main diagonal, and look for a row's largest score before they scale it.
    if shape.causal or shape.scale <= 0 or shape.heads // shape.key_heads > _MOST_HEADS:
        return []
    kernels = [CPU_ATTENTION] * flags[0] if shape.device.type == "cpu" else list(_on_cuda(shape, *flags))
    # Short, and no multiple of any tile.
    keys = 77 if shape.keys == shape.queries else 141 if shape.keys > shape.queries else 45
    trial = shape._replace(
        batch=2,
        heads=4,
        key_heads=4 if shape.key_heads == shape.heads else 2,
        queries=77,
        keys=keys,
        mask_size=(2, 1, 77, keys) if shape.mask_size else (),
        scale=0.8 / math.sqrt(shape.head_size),
    )
    return [(kernel, trial) for kernel in kernels]


def _on_cuda(shape: AttentionShape, flash: bool, efficient: bool, cudnn: bool) -> Iterator[FusedAttention]:
    width, causal = _width(shape), shape.causal is not None
    row = torch.empty(width, dtype=shape.dtype, device=shape.device, requires_grad=True)
    q, k = row.expand(1, shape.heads, shape.queries, -1), row.expand(1, shape.key_heads, shape.keys, -1)
    # With a mask, cuDNN gives NaN gradients for scores near -120, and no zeros for a row that sees no key.
    if shape.mask == "none" and width <= _WIDEST_FLASH_HEAD:
        as_it_is = shape.head_size == shape.value_size == width and shape.batch * shape.heads <= _MOST_HEADS
        if cudnn and as_it_is and torch_private.prefers_cudnn_attention(q, k, causal):
            yield CUDNN_ATTENTION
        if flash and cuda.can_use_flash_attention(cuda.SDPAParams(q, k, k, None, 0.0, causal, True)):
            yield FLASH_ATTENTION
    k = row.expand(1, shape.heads, shape.keys, -1)
    if efficient and cuda.can_use_efficient_attention(cuda.SDPAParams(q, k, k, None, 0.0, causal, False)):
        yield EFFICIENT_ATTENTION


def forward(kernel: FusedAttention, shape: AttentionShape, *tensors: Any) -> tuple[Tensor, ...]:
    """From `q`, `k`, `v` and the mask: the result, and the log-sum as the kernel keeps it."""

    def piece(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> tuple[Tensor, ...]:
        q, k, v, bias = _operands(kernel, shape, q, k, v, mask)
        out, lse = kernel.forward(q, k, v, bias, shape.causal is not None, shape.scale)[:2]
        return _cut(out, shape.value_size), lse

    return _in_pieces(piece, shape, tensors)


def gradient(kernel: FusedAttention, shape: AttentionShape, *tensors: Any) -> tuple[Tensor, ...]:
    """From the operands and results of `forward`, and `g`: the gradients of `q`, `k` and `v`."""

    def piece(q: Tensor, k: Tensor, v: Tensor, mask: Any, out: Tensor, lse: Tensor, g: Tensor) -> Any:
        key_heads = k.shape[1]
        q, k, v, bias = _operands(kernel, shape, q, k, v, mask)
        out, g = _fitted(out, shape), _fitted(g, shape)
        if g.stride() != out.stride():  # cuDNN keeps one plan for both.
            g = torch.empty_like(out).copy_(g)
        lse = lse.contiguous() if lse.is_cuda else lse
        dq, dk, dv = kernel.backward(g, q, k, v, out, lse, bias, shape.causal is not None, shape.scale)[:3]
        if k.shape[1] != key_heads:
            dk, dv = (t.unflatten(1, (key_heads, -1)).sum(2) for t in (dk, dv))
        return _cut(dq, shape.head_size), _cut(dk, shape.head_size), _cut(dv, shape.value_size)

    return _in_pieces(piece, shape, tensors)


def _in_pieces(piece: Callable[..., Any], shape: AttentionShape, tensors: tuple[Any, ...]) -> Any:
    if shape.batch * shape.heads <= _MOST_HEADS:
        # Autograd forbids writes to a view that was made out of its sight.
        return tuple(t.detach() for t in piece(*tensors))
    q, k, v, *others = tensors
    by_examples: dict[int, list[Any]] = {}
    for heads in closed_form.split_heads(shape, _MOST_HEADS):
        rest = (t if t is None else heads.of_queries(t) for t in others)
        results = piece(heads.of_queries(q), heads.of_keys(k), heads.of_keys(v), *rest)
        by_examples.setdefault(heads.batch.start, []).append(results)
    rows = [[torch.cat(parts, 1) for parts in zip(*row, strict=True)] for row in by_examples.values()]
    return tuple(torch.cat(parts) for parts in zip(*rows, strict=True))


def _operands(
    kernel: FusedAttention, shape: AttentionShape, q: Tensor, k: Tensor, v: Tensor, mask: Any
) -> Any:
    if kernel is EFFICIENT_ATTENTION and shape.key_heads != shape.heads:  # It takes no grouped heads.
        k, v = (t.repeat_interleave(shape.heads // shape.key_heads, 1) for t in (k, v))
    if mask is not None:
        padded = -(-shape.keys // (2 * _ALIGNMENT)) * 2 * _ALIGNMENT if q.is_cuda else shape.keys
        bias = q.new_zeros(*mask.shape[:3], padded)[..., : shape.keys]
        bias.masked_fill_(~mask, -math.inf) if mask.dtype == torch.bool else bias.copy_(mask)
        mask = bias.expand(*q.shape[:3], -1) if q.is_cuda else bias
    return _fitted(q, shape), _fitted(k, shape), _fitted(v, shape), mask


def _width(shape: AttentionShape) -> int:
    """The one size to which all heads are padded with zeros."""
    widest = max(shape.head_size, shape.value_size)
    return widest if shape.device.type == "cpu" else -(-widest // _ALIGNMENT) * _ALIGNMENT


def _fitted(tensor: Tensor, shape: AttentionShape) -> Tensor:
    """`tensor`, or a copy with a width and strides that the kernels take."""
    if missing := _width(shape) - tensor.shape[3]:
        tensor = F.pad(tensor, (0, missing))
    a, b, c, last = tensor.stride()
    aligned = tensor.is_cpu or not ((a | b | c) % _ALIGNMENT or tensor.data_ptr() % 16)
    if last == 1 and a and b and c >= tensor.shape[3] and aligned:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)


def _cut(tensor: Tensor, size: int) -> Tensor:
    return tensor if tensor.shape[3] == size else tensor[..., :size].contiguous()


def log_sums(shape: AttentionShape, lse: Tensor) -> Tensor:
    """One for each query, from what any kernel keeps."""
    return lse if lse.shape[2:] == (shape.queries,) else lse.flatten(2)[..., : shape.queries]


def _compare(kernel: FusedAttention, shape: AttentionShape) -> Fault | None:
    tolerance = Tolerance(_TOLERANCES.get(shape.dtype, 5e-2))
    return compare(partial(_both, kernel, shape), "it", shape.device, tolerance)


def _both(kernel: FusedAttention, shape: AttentionShape) -> tuple[Results, Results]:
    """The kernel's results on seeded operands, and then the closed form's in float64."""
    generator = torch.Generator().manual_seed(0)

    def draw(*size: int) -> Tensor:
        return torch.randn(size, generator=generator, dtype=torch.float32, device="cpu")

    q, g = (draw(2, shape.heads, shape.queries, size) for size in (shape.head_size, shape.value_size))
    k, v = (draw(2, shape.key_heads, shape.keys, size) for size in (shape.head_size, shape.value_size))
    # One query's scores all lie near -120, so that a key of zeros, as pads a tile, would overflow.
    k[0, 0, :, 0], q[0, 0, 5, 0] = 8, -15 / shape.scale
    mask = None
    if shape.mask != "none":
        mask = draw(*shape.mask_size)
        # One query sees no key, and some see none of the first tile's.
        mask[1, :, 3] = mask[0, :, 70:, :66] = -1
        mask = mask.masked_fill(mask < -0.5, -math.inf)
    given = [t if t is None else t.to(shape.dtype) for t in (q, k, v, mask, g)]
    placed: list[Any] = [t if t is None else t.to(shape.device) for t in given]
    out, lse = forward(kernel, shape, *placed[:4])
    gradients = gradient(kernel, shape, *placed[:4], out, lse, placed[4])
    theirs = [t.cpu() for t in (out, log_sums(shape, lse), *gradients)]
    exact = shape._replace(dtype=torch.float64, device=torch.device("cpu"))
    wide: list[Any] = [t if t is None else t.double() for t in given]
    out, lse = closed_form.forward(exact, *wide[:4])
    ours = [out, lse, *closed_form.gradient(exact, *[*wide[:4], out, wide[4]])]
    for results in (theirs, ours):  # A row that sees no key may have any log-sum.
        results[1] = results[1].where(out.any(-1), 0)
    return theirs, ours
