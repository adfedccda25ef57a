"""A kind of recurrent layer, and its two computations: by the vendor's kernel and by the time loop."""

import threading
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from maml import torch_private
from maml.ops.context import autocast_enabled, without_autocast
from maml.ops.rnn import time_loop
from maml.ops.rnn.time_loop import Cell, State, Weights
from maml.ops.substitution import computed_in

# Two threads that filter warnings at once could leave a filter in place.
_filtering = threading.RLock()


@dataclass(frozen=True)
class Layer:
    """What kind of layer a call is of. Its kernel is compared with the loop once."""

    cell: Cell
    stock: Callable[..., Any]
    features: int
    hidden: int
    emitted: int
    depth: int
    directions: int
    has_biases: bool
    packed: bool
    batch_first: bool
    device: torch.device
    dtype: torch.dtype
    # The dtype that autocast computes in, if it applies.
    autocast: torch.dtype | None

    def shapes(self, index: int) -> dict[str, tuple[int, ...]]:
        """Of the weights of one direction at this depth, in the order in which PyTorch lists them."""
        gates = self.cell.gates * self.hidden
        features = self.emitted * self.directions if index else self.features
        shapes: dict[str, tuple[int, ...]] = {"input": (gates, features), "hidden": (gates, self.emitted)}
        if self.has_biases:
            shapes |= {"input_bias": (gates,), "hidden_bias": (gates,)}
        return shapes | ({"projection": (self.emitted, self.hidden)} if self.emitted != self.hidden else {})

    def all_shapes(self) -> list[tuple[int, ...]]:
        return [s for i in range(self.depth) for s in [*self.shapes(i).values()] * self.directions]

    def __str__(self) -> str:
        features = (
            f"{self.features} -> {self.hidden}",
            self.emitted != self.hidden and f"projected to {self.emitted}",
            self.depth > 1 and f"{self.depth} layers",
            self.directions == 2 and "bidirectional",
            self.packed and "packed",
        )
        return f"{self.cell.name} {', '.join(text for text in features if text)}"


def has_kernel(layer: Layer) -> bool:
    """Elsewhere PyTorch's own layer is a time loop too."""
    on_cuda = layer.device.type == "cuda" and layer.dtype.is_floating_point
    return on_cuda or (_suits_onednn(layer) and not layer.autocast)


def library_of(layer: Layer) -> str:
    if layer.device.type == "cuda" and torch.backends.cudnn.enabled and torch.backends.cudnn.is_available():
        return "cuDNN's RNN"
    return "oneDNN's RNN" if _suits_onednn(layer) else "PyTorch's RNN"


def _suits_onednn(layer: Layer) -> bool:
    plain_lstm = layer.cell is time_loop.LSTM and not layer.packed and layer.emitted == layer.hidden
    enabled = torch.backends.mkldnn.is_available() and bool(torch.backends.mkldnn.enabled)
    return plain_lstm and enabled and layer.device.type == "cpu" and layer.dtype == torch.float32


def run_kernel(layer: Layer, batch_sizes: list[int], in_one_block: bool, *operands: Tensor) -> Any:
    """With the train flag, which makes cuDNN keep what its backward needs, and with no dropout."""
    # Cast here, as autocast would give cuDNN float16 even where bfloat16 is asked for.
    x, *rest = (t.to(layer.autocast) for t in operands) if layer.autocast else operands
    rest = [t.contiguous() for t in rest]  # cuDNN refuses a state that is not, such as an expanded one.
    state, weights = rest[: layer.cell.states], rest[layer.cell.states :]
    train = torch.is_grad_enabled()
    settings = weights, layer.has_biases, layer.depth, 0.0, train, layer.directions == 2
    hx = state if layer.cell.states > 1 else state[0]
    with without_autocast(layer.device), ExitStack() as stack:
        if x.is_cuda and not in_one_block:
            # cuDNN copies them into one block, and advises a call that cannot help fast weights.
            stack.enter_context(_filtering)
            stack.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", "RNN module weights are not part")
        if layer.packed:
            return layer.stock(x, torch.tensor(batch_sizes, device="cpu"), hx, *settings)
        return layer.stock(x, hx, *settings, layer.batch_first)


def loop_again(layer: Layer, batch_sizes: list[int], *operands: Tensor) -> tuple[Tensor, ...]:
    """The loop for a backward pass, under the forward pass's autocast."""
    with torch.autocast(layer.device.type, layer.autocast, layer.autocast is not None, cache_enabled=False):
        return run_loop(layer, batch_sizes, operands, 0.0)


def run_loop(layer: Layer, batch_sizes: list[int], operands: State, dropout: float) -> tuple[Tensor, ...]:
    x = operands[0].transpose(0, 1) if layer.batch_first else operands[0]
    initial, remaining = operands[1 : 1 + layer.cell.states], iter(operands[1 + layer.cell.states :])
    weights = [
        [Weights(**{field: next(remaining) for field in layer.shapes(0)}) for _ in range(layer.directions)]
        for _ in range(layer.depth)
    ]
    rows, state = time_loop.run_layers(layer.cell, x.flatten(0, -2), batch_sizes, initial, weights, dropout)
    fused = x.is_cuda or _suits_onednn(layer)
    rows, *final = as_fused_kernels_give(rows, *state) if fused else (rows, *state)
    output = rows if layer.packed else torch_private.untracked_view(rows, (*x.shape[:2], rows.shape[-1]))
    return output.transpose(0, 1) if layer.batch_first else output, *final


def as_fused_kernels_give(*results: Tensor) -> State:
    """Autocast narrows a fused kernel's state too, whereas the loop's keeps its dtype."""
    dtype = computed_in(results[0])
    return tuple(t.to(dtype) for t in results) if autocast_enabled(results[0].device) else results
