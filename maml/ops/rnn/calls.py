"""Substitutes for the functions behind RNN, GRU, LSTM and their cells.

cuDNN's RNN has no gradient in eval mode, no second derivative and no forward mode; oneDNN's has no forward
mode; none runs under `vmap`. So the vendor's kernel serves the forward pass and the first derivative where
it can, and the time loop does the rest.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.errors import first_sentence
from maml.kernels.refusals import classify
from maml.ops.context import Chooser, autocast_enabled
from maml.ops.rnn import flattening, packing, time_loop, vendor
from maml.ops.rnn.comparison import fault_of
from maml.ops.rnn.layer import (
    Layer,
    as_fused_kernels_give,
    has_kernel,
    library_of,
    loop_again,
    run_kernel,
    run_loop,
)
from maml.ops.rnn.time_loop import Cell, State, Weights
from maml.ops.substitution import computed_in, is_dense

_SETTINGS = ("hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional")
_DENSE = ("input", *_SETTINGS, "batch_first")
_PACKED = ("data", "batch_sizes", *_SETTINGS)
_ANY_ORDER = "a gradient of any order may be asked for"


class _Call(NamedTuple):
    """A valid call of a whole recurrent layer."""

    layer: Layer
    batch_sizes: list[int]
    # The input, the initial states and the weights.
    operands: tuple[Tensor, ...]
    # 0 wherever none is applied.
    dropout: float


def _layer(cell: Cell, stock: Callable[..., Any], chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    call = _parse(cell, stock, args, kwargs)
    # A trace of the loop would hold for one sequence length only.
    if call is None or torch.jit.is_tracing():
        return NotImplemented
    as_given = partial(stock, *args, **kwargs)
    if _is_recomputed_under_vmap(call):
        with torch_private.outside_transform() if torch_private.transform_kinds() else nullcontext():
            return _run(call, chooser, _ANY_ORDER, as_given)
    return _run(call, chooser, _why_differentiable(*call.operands), as_given)


def _run(call: _Call, chooser: Chooser, differentiable: str | None, as_given: Callable[[], Any]) -> Any:
    layer, subject, library = call.layer, str(call.layer), library_of(call.layer)
    launch = chooser.launch_rnn if layer.device.type == "cuda" else operator.call
    own = all(isinstance(weight, nn.Parameter) for weight in call.operands[1 + layer.cell.states :])
    # A replay would launch cuDNN with the flags as they are then, which may allow TF32.
    suits_cudnn = own and not call.dropout and not (chooser.exact and torch_private.is_recording())
    warn = False
    try:
        if differentiable is None and (layer.device.type != "cuda" or suits_cudnn):
            result = launch(as_given)
            chooser.note(subject, f"kept {library}: no gradient can be asked for")
            return result
        reason = _why_not_vendor(call, chooser, differentiable)
        if reason is None and (fault := fault_of(layer)):
            reason, warn = f"{library} {fault.words}", fault.wrong
        if reason is None:
            ways = vendor.Ways(
                partial(run_kernel, layer, call.batch_sizes, own and not layer.autocast),
                partial(loop_again, layer, call.batch_sizes),
                launch,
                lambda why: chooser.note(subject, f"time loop: {why}"),
            )
            if differentiable is None:
                result = launch(partial(ways.kernel, *call.operands))
            else:
                result = vendor.run(ways, call.operands)
            purpose = "for the first derivative too" if differentiable else "no gradient can be asked for"
            chooser.note(subject, f"kept {library}: {purpose}")
            return result
    except RuntimeError as error:
        if classify(error, layer.device) is None:
            raise
        reason, warn = f"{library} refused ({first_sentence(error)})", True
    chooser.note(subject, f"time loop: {reason}", warn=warn)
    return run_loop(*call)


def _why_differentiable(*tensors: Tensor) -> str | None:
    if torch_private.transforms_active():
        return "under task batching or a torch.func transform"
    if torch_private.forward_mode_active():
        return "under forward-mode differentiation"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return _ANY_ORDER
    return None


def _is_recomputed_under_vmap(call: _Call) -> bool:
    """A checkpoint must repeat its first pass, also in a backward pass that maps over gradients."""
    if not (torch_private.transforms_active() and torch_private.maybe_checkpointing()):
        return False
    if torch_private.forward_mode_active() or torch_private.transform_kinds() not in ([], ["Vmap"]):
        return False
    plain = all(torch_private.unwrapped(t) is t for t in call.operands)
    return plain and torch.is_grad_enabled() and any(t.requires_grad for t in call.operands)


def _why_not_vendor(call: _Call, chooser: Chooser, differentiable: str | None) -> str | None:
    if differentiable not in (None, _ANY_ORDER):
        return differentiable
    layer = call.layer
    plain = all(type(t) in (Tensor, nn.Parameter) and t.numel() for t in call.operands)
    if not (plain and has_kernel(layer)):
        return differentiable or "the vendor's kernel does not take these operands"
    if call.dropout:
        # Reentrant checkpointing runs a layer without gradients and then with, so those need equal masks too.
        return "dropout applies, and a higher derivative could not draw the kernel's masks again"
    if differentiable and chooser.expects_second_order():
        return vendor.HIGHER_ORDER
    return vendor.why_traced() or vendor.why_no_hooks()


def _cell(
    cell: Cell,
    chooser: Chooser,
    input: Any,
    hx: Any,
    w_ih: Any,
    w_hh: Any,
    b_ih: Any = None,
    b_hh: Any = None,
) -> Any:
    state, weights = _state(cell, hx), Weights(w_ih, w_hh, b_ih, b_hh)
    tensors = (input, *state, *(weight for weight in weights if weight is not None))
    if len(state) != cell.states or not _compatible(tensors) or any(t.ndim != 2 for t in (input, *state)):
        return NotImplemented
    batch, size = input.shape[0], state[0].shape[1]
    if any(t.shape != (batch, size) for t in state) or not _fits(cell, weights, input.shape[1], size):
        return NotImplemented
    subject, reason = f"{cell.name}Cell {input.shape[1]} -> {size}", _why_differentiable(*tensors)
    if reason is None:
        chooser.note(subject, "kept PyTorch's cell: no gradient can be asked for")
        return NotImplemented
    chooser.note(subject, f"written out: {reason}")
    state = time_loop.run_cell(cell, input, state, weights)
    if input.is_cuda:
        state = as_fused_kernels_give(*state)
    return state if cell.states > 1 else state[0]


def _parse(
    cell: Cell, stock: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> _Call | None:
    """None for an invalid call, which broadcasting in the loop could make look valid."""
    packed = "batch_first" not in kwargs and not (len(args) == len(_DENSE) and isinstance(args[3], bool))
    names = _PACKED if packed else _DENSE
    given = dict(zip(names, args, strict=False)) | kwargs
    if given.keys() != set(names):
        return None
    x, initial, parameters = given[names[0]], _state(cell, given["hx"]), given["params"]
    depth, directions = given["num_layers"], 2 if given["bidirectional"] else 1
    if len(initial) != cell.states or not _compatible((x, *initial, *parameters)):
        return None
    if x.ndim != (2 if packed else 3) or any(part.ndim != 3 for part in initial) or depth < 1:
        return None

    batch_first = not packed and given["batch_first"]
    if packed:
        sizes = packing.descending_counts(given["batch_sizes"])
        if sum(sizes) != len(x):
            return None
    else:
        sizes = [x.shape[0]] * x.shape[1] if batch_first else [x.shape[1]] * x.shape[0]
    if not sizes or any(part.shape[:2] != (depth * directions, sizes[0]) for part in initial):
        return None

    autocast = computed_in(x) if autocast_enabled(x.device) else None
    layer = Layer(
        cell,
        stock,
        features=x.shape[-1],
        hidden=initial[-1].shape[2],
        emitted=initial[0].shape[2],
        depth=depth,
        directions=directions,
        has_biases=given["has_biases"],
        packed=packed,
        batch_first=batch_first,
        device=x.device,
        dtype=x.dtype,
        autocast=None if autocast == torch.float64 else autocast,
    )
    if [weight.shape for weight in parameters] != layer.all_shapes():
        return None
    dropout = given["dropout"] if given["train"] and depth > 1 else 0.0
    return _Call(layer, sizes, (x, *initial, *parameters), dropout)


def _state(cell: Cell, hx: Any) -> State:
    return tuple(hx) if cell.states > 1 else (hx,)


def _fits(cell: Cell, weights: Weights, features: int, size: int) -> bool:
    gates = cell.gates * size
    shapes = ((gates, features), (gates, size), (gates,), (gates,))
    return all(w is None or w.shape == shape for w, shape in zip(weights, shapes, strict=False))


def _compatible(tensors: Sequence[Any]) -> bool:
    return all(map(is_dense, tensors)) and len({(t.device, computed_in(t)) for t in tensors}) == 1


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.lstm: partial(_layer, time_loop.LSTM, torch.lstm),
    torch.gru: partial(_layer, time_loop.GRU, torch.gru),
    torch.rnn_tanh: partial(_layer, time_loop.RNN_TANH, torch.rnn_tanh),
    torch.rnn_relu: partial(_layer, time_loop.RNN_RELU, torch.rnn_relu),
    torch.lstm_cell: partial(_cell, time_loop.LSTM),
    torch.gru_cell: partial(_cell, time_loop.GRU),
    torch.rnn_tanh_cell: partial(_cell, time_loop.RNN_TANH),
    torch.rnn_relu_cell: partial(_cell, time_loop.RNN_RELU),
    Tensor.data_ptr: flattening.data_ptr,
    **packing.SUBSTITUTES,
}
