"""Substitutes for the functions behind RNN, GRU, LSTM and their cells.

cuDNN's RNN has no gradient in eval mode, no second derivative and no forward mode; oneDNN's has no forward
mode; none runs under `vmap`. The forward call fixes the kernel before anyone says which derivative they
want, so the stock kernel is kept only where no gradient can be asked for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from maml import torch_private
from maml.errors import one_line
from maml.kernels.refusals import classify
from maml.ops.context import Chooser, autocast_enabled
from maml.ops.rnn import flattening, packing, time_loop
from maml.ops.rnn.time_loop import Cell, State, Weights

_SETTINGS = ("hx", "params", "has_biases", "num_layers", "dropout", "train", "bidirectional")
_DENSE = ("input", *_SETTINGS, "batch_first")
_PACKED = ("data", "batch_sizes", *_SETTINGS)


@dataclass(frozen=True)
class _Call:
    """A valid call of a whole recurrent layer."""

    cell: Cell
    x: Tensor
    batch_sizes: list[int]
    batch_first: bool
    initial: State
    layers: list[list[Weights]]
    parameters: Sequence[Tensor]
    # 0 wherever none is applied.
    dropout: float

    @property
    def packed(self) -> bool:
        return self.x.ndim == 2

    @property
    def projected(self) -> bool:
        return self.layers[0][0].projection is not None

    def __str__(self) -> str:
        # Without the batch and the length, which would give a line to every batch of sequences.
        features = (
            f"{self.x.shape[-1]} -> {self.initial[-1].shape[-1]}",
            self.projected and f"projected to {self.initial[0].shape[-1]}",
            len(self.layers) > 1 and f"{len(self.layers)} layers",
            len(self.layers[0]) == 2 and "bidirectional",
            self.packed and "packed",
        )
        return f"{self.cell.name} {', '.join(text for text in features if text)}"


def _layer(cell: Cell, stock: Callable[..., Any], chooser: Chooser, *args: Any, **kwargs: Any) -> Any:
    call = _parse(cell, args, kwargs)
    # A trace of the loop would hold for one sequence length only.
    if call is None or torch.jit.is_tracing():
        return NotImplemented
    reason = _why_differentiable(call.x, *call.initial, *call.parameters) or _why_not_cudnn(call)
    if reason is None:
        try:
            result = stock(*args, **kwargs)
        except RuntimeError as error:
            if classify(error, call.x.device) is None:
                raise
            said = one_line(error).split(". ")[0]
            chooser.note(str(call), f"time loop: {_library(call)} refused ({said})", warn=True)
        else:
            chooser.note(str(call), f"kept {_library(call)}: no gradient can be asked for")
            return result
    else:
        chooser.note(str(call), f"time loop: {reason}")
    return _loop(call)


def _why_differentiable(*tensors: Tensor) -> str | None:
    if torch_private.transforms_active():
        return "under task batching or a torch.func transform"
    if torch_private.forward_mode_active():
        return "under forward-mode differentiation"
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        return "a gradient of any order may be asked for"
    return None


def _why_not_cudnn(call: _Call) -> str | None:
    if not call.x.is_cuda:
        return None
    if call.dropout:
        # Reentrant checkpointing runs a layer without gradients and then with, and needs equal masks.
        return "cuDNN would draw other dropout masks than a pass with gradients"
    own = all(isinstance(weight, nn.Parameter) for weight in call.parameters)
    if not own and len({weight.untyped_storage().data_ptr() for weight in call.parameters}) > 1:
        return "fast weights are not in the single buffer that cuDNN wants"
    return None


def _library(call: _Call) -> str:
    if call.x.is_cuda and torch.backends.cudnn.is_acceptable(call.x):
        return "cuDNN's RNN"
    return "oneDNN's RNN" if _suits_onednn(call) else "PyTorch's RNN"


def _suits_onednn(call: _Call) -> bool:
    plain_lstm = call.cell is time_loop.LSTM and not call.packed and not call.projected
    enabled = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return plain_lstm and enabled and call.x.is_cpu and call.x.dtype == torch.float32


def _loop(call: _Call) -> tuple[Tensor, ...]:
    x = call.x.transpose(0, 1) if call.batch_first else call.x
    rows, state = time_loop.run_layers(
        call.cell, x.flatten(0, -2), call.batch_sizes, call.initial, call.layers, call.dropout
    )
    fused = call.x.is_cuda or _suits_onednn(call)
    rows, *final = _as_fused_kernels_give(rows, *state) if fused else (rows, *state)
    output = rows if call.packed else torch_private.untracked_view(rows, (*x.shape[:2], rows.shape[-1]))
    return output.transpose(0, 1) if call.batch_first else output, *final


def _as_fused_kernels_give(*results: Tensor) -> State:
    """Autocast narrows a fused kernel's state too, whereas the loop's keeps its dtype."""
    dtype = _computed_in(results[0])
    return tuple(t.to(dtype) for t in results) if autocast_enabled(results[0].device) else results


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
    if any(t.shape != (batch, size) for t in state) or not _fits(cell, weights, input.shape[1], size, size):
        return NotImplemented
    subject, reason = f"{cell.name}Cell {input.shape[1]} -> {size}", _why_differentiable(*tensors)
    if reason is None:
        chooser.note(subject, "kept PyTorch's cell: no gradient can be asked for")
        return NotImplemented
    chooser.note(subject, f"written out: {reason}")
    state = time_loop.run_cell(cell, input, state, weights)
    if input.is_cuda:
        state = _as_fused_kernels_give(*state)
    return state if cell.states > 1 else state[0]


def _parse(cell: Cell, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Call | None:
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

    emitted, hidden = initial[0].shape[2], initial[-1].shape[2]
    fields = ["input", "hidden"]
    fields += ["input_bias", "hidden_bias"] if given["has_biases"] else []
    fields += ["projection"] if emitted != hidden else []
    if len(parameters) != depth * directions * len(fields):
        return None
    remaining = iter(parameters)
    layers = [
        [Weights(**{field: next(remaining) for field in fields}) for _ in range(directions)]
        for _ in range(depth)
    ]
    for index, layer in enumerate(layers):
        features = emitted * directions if index else x.shape[-1]
        if not all(_fits(cell, weights, features, hidden, emitted) for weights in layer):
            return None
    dropout = given["dropout"] if given["train"] and depth > 1 else 0.0
    return _Call(cell, x, sizes, batch_first, initial, layers, parameters, dropout)


def _state(cell: Cell, hx: Any) -> State:
    return tuple(hx) if cell.states > 1 else (hx,)


def _fits(cell: Cell, weights: Weights, features: int, hidden: int, emitted: int) -> bool:
    gates = cell.gates * hidden
    shapes = ((gates, features), (gates, emitted), (gates,), (gates,), (emitted, hidden))
    return all(w is None or w.shape == shape for w, shape in zip(weights, shapes, strict=True))


def _compatible(tensors: Sequence[Any]) -> bool:
    if not all(isinstance(t, Tensor) and t.layout == torch.strided and not t.is_nested for t in tensors):
        return False
    return len({(t.device, _computed_in(t)) for t in tensors}) == 1


def _computed_in(tensor: Tensor) -> torch.dtype:
    if tensor.is_floating_point() and tensor.dtype != torch.float64 and autocast_enabled(tensor.device):
        return torch.get_autocast_dtype(tensor.device.type)
    return tensor.dtype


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
