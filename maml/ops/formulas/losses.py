"""Losses that lack a second derivative or forward mode in stock PyTorch."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml import torch_private
from maml.ops.context import Chooser
from maml.ops.substitution import by_formula, gradient_possible, in_forward_mode, is_symbolic

# The log-probability of what cannot happen. With -inf, derivatives would be NaN.
_IMPOSSIBLE = -1e30
_stock_linear_cross_entropy: Any = getattr(F, "linear_cross_entropy", None)  # PyTorch 2.11 lacks it.


def _reduce(losses: Tensor, reduction: str, size_average: Any = None, reduce: Any = None) -> Any:
    if size_average is not None or reduce is not None:  # The deprecated spelling.
        reduction = "none" if reduce is False else "sum" if size_average is False else "mean"
    if reduction == "none":
        return losses
    if reduction == "sum":
        return losses.sum()
    return losses.mean() if reduction in ("mean", "elementwise_mean") else NotImplemented


def multi_margin_loss(
    input: Tensor,
    target: Tensor,
    p: int = 1,
    margin: float = 1.0,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    if p not in (1, 2) or input.ndim > 2 or target.numel() != math.prod(input.shape[:-1]):
        return NotImplemented
    scores, labels = torch.atleast_2d(input), target.reshape(-1, 1)
    hinges = F.relu(margin - scores.gather(1, labels) + scores)
    hinges = hinges.masked_fill(labels == torch.arange(scores.shape[1], device=scores.device), 0)
    losses = (hinges if p == 1 else hinges.square()).mean(1)
    if weight is not None:
        losses = losses * weight.index_select(0, labels[:, 0])
    return _reduce(losses.reshape(target.shape), reduction, size_average, reduce)


def multilabel_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    if input.ndim > 2 or input.shape != target.shape:
        return NotImplemented
    scores, labels = torch.atleast_1d(input), torch.atleast_1d(target)
    listed = (labels < 0).cumsum(-1) == 0  # A sample's labels end at its first negative entry.
    labels = labels * listed
    is_label = torch.zeros_like(labels).scatter_add(-1, labels, listed.long()) > 0
    hinges = F.relu(1 - scores.gather(-1, labels).unsqueeze(-1) + scores.unsqueeze(-2))
    losses = hinges.masked_fill(~listed.unsqueeze(-1) | is_label.unsqueeze(-2), 0).sum(-2).mean(-1)
    return _reduce(losses, reduction, size_average, reduce)


def soft_margin_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Any:
    return _reduce(-F.logsigmoid(input * target), reduction, size_average, reduce)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0, weight: Tensor | None = None
) -> Any:
    if delta <= 0:
        return NotImplemented
    error = input - target
    losses = torch.where(error.abs() < delta, error.square() / 2, delta * (error.abs() - delta / 2))
    return _reduce(losses if weight is None else losses * weight, reduction)


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """The forward recursion of Graves et al. (2006), over each target with blanks around its labels."""
    if is_symbolic(log_probs.shape[0]):
        return NotImplemented
    frames = log_probs if log_probs.ndim == 3 else log_probs.unsqueeze(1)
    durations, lengths = (
        torch.as_tensor(t, device=frames.device).long().reshape(frames.shape[1], 1)
        for t in (input_lengths, target_lengths)
    )
    labels = _padded_labels(targets.to(frames.device).long(), lengths, blank, len(frames))
    states = F.pad(torch.stack((torch.full_like(labels, blank), labels), 2).flatten(1), (0, 1), value=blank)
    # A path may jump over a blank, unless that parts two equal labels.
    no_jump = states == F.pad(states, (2, 0), value=blank)[:, :-2]
    position = torch.arange(states.shape[1], device=frames.device)
    alpha = torch.where(position == 0, 0.0, _IMPOSSIBLE).to(frames.dtype).expand(states.shape)
    for time, emitted in enumerate(frames.gather(2, states.expand(len(frames), -1, -1)).unbind()):
        before = F.pad(alpha, (2, 0), value=_IMPOSSIBLE)
        paths = torch.stack((alpha, before[:, 1:-1], before[:, :-2].masked_fill(no_jump, _IMPOSSIBLE)))
        reached = paths.logsumexp(0) + emitted
        reached = reached.masked_fill(reached < _IMPOSSIBLE / 2, _IMPOSSIBLE)
        alpha = torch.where(time < durations, reached, alpha)
    final = (position == 2 * lengths) | (position == 2 * lengths - 1)
    losses = -alpha.masked_fill(~final, _IMPOSSIBLE).logsumexp(1)
    losses = losses.masked_fill(losses > -_IMPOSSIBLE / 2, 0 if zero_infinity else math.inf)
    if reduction == "mean":
        losses = losses / lengths[:, 0].clamp(min=1)
    return _reduce(losses if log_probs.ndim == 3 else losses[0], reduction)


def _padded_labels(targets: Tensor, lengths: Tensor, blank: int, frames: int) -> Tensor:
    """One row per sample, filled up with blanks, from padded or concatenated targets."""
    # A target with more labels than there are frames is impossible anyway.
    unreadable = torch_private.transforms_active() or torch_private.fx_tracing()
    width = min(targets.shape[-1], frames + 1) if unreadable else int(lengths.max())
    position = torch.arange(width, device=targets.device)
    if targets.ndim == 1:
        targets = targets[(lengths.cumsum(0) - lengths + position).clamp(max=len(targets) - 1)]
    return targets[:, :width].masked_fill(position >= lengths, blank)


def linear_cross_entropy(chooser: Chooser, *args: Any, options: Any = None, **kwargs: Any) -> Any:
    """With `options`, stock PyTorch computes the gradient in the forward pass and treats it as a constant."""
    tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
    if options is None or not gradient_possible(*tensors):
        return NotImplemented
    remark = "options are ignored and all logits are held at once, as chunks give a wrong second derivative"
    chooser.note("linear_cross_entropy", remark, warn=True)
    return _stock_linear_cross_entropy(*args, **kwargs)


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    F.multi_margin_loss: by_formula(F.multi_margin_loss, multi_margin_loss),
    F.multilabel_margin_loss: by_formula(F.multilabel_margin_loss, multilabel_margin_loss),
    F.ctc_loss: by_formula(F.ctc_loss, ctc_loss),
    F.soft_margin_loss: by_formula(F.soft_margin_loss, soft_margin_loss, needed=in_forward_mode),
    F.huber_loss: by_formula(F.huber_loss, huber_loss, needed=in_forward_mode),
}
if _stock_linear_cross_entropy is not None:
    SUBSTITUTES[_stock_linear_cross_entropy] = linear_cross_entropy
