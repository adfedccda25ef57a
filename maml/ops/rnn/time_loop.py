"""Recurrent layers as a time loop of ordinary operators, which differentiate to any order.

A batch of sequences is always in packed form here: the rows of all steps in one matrix, and the number
of rows in each step. Nothing is written in place, since `vmap` may map the weights but not the state.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.ops.context import to_autocast_dtype

# (h,), or (h, c) for an LSTM.
State = tuple[Tensor, ...]


class Weights(NamedTuple):
    """Of one layer in one direction."""

    input: Tensor
    hidden: Tensor
    input_bias: Tensor | None = None
    hidden_bias: Tensor | None = None
    projection: Tensor | None = None


class Cell(NamedTuple):
    name: str
    gates: int
    states: int
    # From the input's and the hidden state's shares of the gates, and the state, to the next state.
    update: Callable[[Tensor, Tensor, State], State]
    # Whether the two shares are only ever added, so that one of them can carry both biases.
    additive: bool = True


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    admit, forget, candidate, emit = (of_input + of_hidden).chunk(4, -1)
    c = forget.sigmoid() * state[1] + admit.sigmoid() * candidate.tanh()
    return emit.sigmoid() * c.tanh(), c


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    size = state[0].shape[-1]
    input_gates, input_candidate = of_input.split((2 * size, size), -1)
    hidden_gates, hidden_candidate = of_hidden.split((2 * size, size), -1)
    reset, keep = (input_gates + hidden_gates).sigmoid().chunk(2, -1)
    candidate = (input_candidate + reset * hidden_candidate).tanh()
    return (candidate + keep * (state[0] - candidate),)


LSTM = Cell("LSTM", 4, 2, _lstm)
GRU = Cell("GRU", 3, 1, _gru, additive=False)
RNN_TANH = Cell("RNN", 1, 1, lambda of_input, of_hidden, _: ((of_input + of_hidden).tanh(),))
RNN_RELU = Cell("RNN", 1, 1, lambda of_input, of_hidden, _: ((of_input + of_hidden).relu(),))


def run_cell(cell: Cell, x: Tensor, state: State, weights: Weights) -> State:
    of_input = F.linear(*to_autocast_dtype(x, weights.input, weights.input_bias))
    of_hidden = F.linear(*to_autocast_dtype(state[0], weights.hidden, weights.hidden_bias))
    return cell.update(of_input, of_hidden, state)


def run_layers(
    cell: Cell,
    rows: Tensor,
    batch_sizes: list[int],
    initial: State,
    layers: Sequence[Sequence[Weights]],
    dropout: float,
) -> tuple[Tensor, State]:
    """The last layer's rows, and the final states. Each layer has one or two directions.

    `initial` and the final states have a leading axis over layers and directions.
    """
    starts = zip(*(part.unbind() for part in initial), strict=True)
    finals = []
    for depth, directions in enumerate(layers):
        if depth and dropout:
            rows = torch.dropout(rows, dropout, True)
        outputs = []
        for direction, weights in enumerate(directions):
            output, final = _sweep(cell, rows, batch_sizes, next(starts), weights, backwards=direction == 1)
            outputs.append(output)
            finals.append(final)
        rows = _join(outputs, -1)
    return rows, tuple(torch.stack(parts) for parts in zip(*finals, strict=True))


def _sweep(
    cell: Cell, rows: Tensor, batch_sizes: list[int], initial: State, weights: Weights, *, backwards: bool
) -> tuple[Tensor, State]:
    input_bias, hidden_bias = weights.input_bias, weights.hidden_bias
    if cell.additive and input_bias is not None and hidden_bias is not None:
        input_bias, hidden_bias = input_bias + hidden_bias, None
    # One product for all steps, and one split: the gradient of each slice would be as large as the whole.
    steps = F.linear(*to_autocast_dtype(rows, weights.input, input_bias)).split(batch_sizes)
    hidden, hidden_bias, projection = to_autocast_dtype(weights.hidden, hidden_bias, weights.projection)
    hidden, projection = hidden.t(), None if projection is None else projection.t()

    running = batch_sizes[-1 if backwards else 0]
    state = tuple(part[:running] for part in initial)
    outputs: list[Tensor] = []
    ended: list[State] = []
    for of_input, size in list(zip(steps, batch_sizes, strict=True))[:: -1 if backwards else 1]:
        if size < running:
            state, rest = zip(*(part.split((size, running - size)) for part in state), strict=True)
            ended.append(rest)
        elif size > running:
            state = tuple(torch.cat((s, i[running:size])) for s, i in zip(state, initial, strict=True))
        running = size
        of_hidden = _times(state[0], hidden)
        state = cell.update(of_input, of_hidden if hidden_bias is None else of_hidden + hidden_bias, state)
        if projection is not None:
            state = (_times(state[0], projection), *state[1:])
        outputs.append(state[0])
    final = tuple(_join(parts, 0) for parts in zip(state, *reversed(ended), strict=True))
    if backwards:
        outputs.reverse()
    # Nested forward mode is wrong through any custom Function.
    return torch.cat(outputs) if torch_private.forward_mode_active() else _JoinSteps.apply(*outputs), final


class _JoinSteps(torch.autograd.Function):
    """`cat` slices its gradient step by step, which makes a second derivative quadratic in the length."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*steps: Tensor) -> Tensor:
        return torch.cat(steps)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        ctx.sizes = [step.shape[0] for step in inputs]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, ...]:
        return g.split(ctx.sizes)


def _times(h: Tensor, matrix: Tensor) -> Tensor:
    """Under autocast, the state may be wider than the weights."""
    return torch.mm(h if h.dtype == matrix.dtype else h.to(matrix.dtype), matrix)


def _join(tensors: Sequence[Tensor], axis: int) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tuple(tensors), axis)
