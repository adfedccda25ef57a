"""Penalties on the norm of a critic's input gradient."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, Literal, overload

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from maml import torch_private
from maml.errors import PolicyWarning, UserError
from maml.gan.coupling import describe_coupling, watching_coupling
from maml.gan.flat_slopes import without_flat_slopes
from maml.gan.input_gradient import input_gradient
from maml.policy.library_call import is_exact, library_call
from maml.policy.policy import Policy, entered_policies
from maml.policy.recomputation import for_second_order
from maml.state.held_weights import modules_behind
from maml.trees import map_tensors, recordable, recording, split_tensors, upload

# The samples that each kind reads.
_NEEDS = {
    "two_sided": ("real", "fake"),
    "one_sided": ("real", "fake"),
    "r1": ("real",),
    "r2": ("fake",),
    "dragan": ("real",),
}
KINDS = tuple(_NEEDS)
_PLAIN = {Tensor, type(None)}


@overload
def gradient_penalty(
    critic: Callable[..., Any],
    real: Tensor | None = None,
    fake: Tensor | None = None,
    *,
    kind: str = "two_sided",
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    patches: str = "sum",
    generator: torch.Generator | None = None,
    return_norms: Literal[False] = False,
    return_scores: Literal[False] = False,
) -> Tensor: ...
@overload
def gradient_penalty(
    critic: Callable[..., Any],
    real: Tensor | None = None,
    fake: Tensor | None = None,
    *,
    kind: str = "two_sided",
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    patches: str = "sum",
    generator: torch.Generator | None = None,
    return_norms: bool = False,
    return_scores: bool = False,
) -> Any: ...
def gradient_penalty(
    critic: Callable[..., Any],
    real: Tensor | None = None,
    fake: Tensor | None = None,
    *,
    kind: str = "two_sided",
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    patches: str = "sum",
    generator: torch.Generator | None = None,
    return_norms: bool = False,
    return_scores: bool = False,
) -> Any:
    """Penalise the norm of a critic's gradient in its input, as WGAN-GP, R1, R2 and DRAGAN do.

    Each sample has one norm, over all its axes. The penalty can be differentiated to any order in the
    critic's weights, also where the gradient is zero, and not at all in `real` or `fake`. Under
    `torch.no_grad()` you get its value alone.

    Under autocast, add it to the loss and scale that as usual: it needs no `GradScaler` of its own. In
    float16 it reads the input gradient's largest entry, which waits for the device. If that is below 2⁻¹⁰,
    it takes the gradient again from scores scaled by up to 2¹⁵, and backward hooks then fire again.

    Args:
        critic: Any callable that scores each sample on its own. It is called once, as
            `critic(points, *args, **kwargs)`. It returns a tensor, or a list, tuple or dict of them, all of
            which count. Batch norm by batch statistics gets a `PolicyWarning`, which under `torch.compile`
            cannot name the layer. Statistics that are computed by hand or in TorchScript go unnoticed.
        real: Samples of any rank, along the first axis. "r2" ignores them.
        fake: Samples of the same shape. "r1" and "dragan" ignore them.
        kind: "two_sided" is WGAN-GP's (norm - 1)^2 at random points between real and fake, and "one_sided"
            counts only norms above 1. "r1" and "r2" are norm^2, with no half, at real and at fake samples.
            "dragan" is (norm - 1)^2 at random points between each real sample and a noisy copy. Its noise
            is uniform per element, from zero to half the standard deviation of the whole batch.
        args: More arguments for the critic, such as labels. Tensors other than an `nn.Parameter` are
            detached, also inside lists and dicts, since they may come from the generator. So compute a
            learnt embedding inside `critic`.
        kwargs: Keywords for the critic, treated likewise.
        patches: Whether a sample with several scores counts as their "sum" or their "mean". In a
            mean, each of several outputs has the same weight, whatever its size.
        generator: The source of random numbers, on any device. By default PyTorch's global one.
        return_norms: Whether to also return each sample's norm, detached.
        return_scores: Whether to also return what the critic gave at the points, with its graph. For "r1"
            and "r2" those are the samples' own scores, so the loss needs no second pass over them. No
            gradient reaches the generator network through them.

    Returns:
        The mean cost over the samples, unweighted and in at least float32. With `return_norms` or
        `return_scores`, it comes first in a tuple, followed by the norms and then the scores.

    Example:
        >>> import torch, maml
        >>> real, fake = torch.randn(8, 2), torch.randn(8, 2)
        >>> def critic(x):  # Its slope is 3 everywhere.
        ...     return 3 * x[:, 0]
        >>> maml.gradient_penalty(critic, real, fake).item()
        4.0
        >>> maml.gradient_penalty(critic, real, kind="r1").item()
        9.0
    """
    if not callable(critic):
        raise UserError(f"The critic must be a module or a function, not a {type(critic).__name__}.")
    if kind not in KINDS:
        raise UserError(f"There is no penalty of kind {kind!r}. Choose one of {', '.join(KINDS)}.")
    if not isinstance(args, tuple | list):
        raise UserError(f"args must be a tuple, such as (labels,), not a {type(args).__name__}.")
    if not isinstance(kwargs, Mapping | None):
        raise UserError(f"kwargs must be a dict of the critic's keywords, not a {type(kwargs).__name__}.")
    if patches not in ("sum", "mean"):
        raise UserError(f"patches must be 'sum' or 'mean', not {patches!r}.")
    if generator is not None and not isinstance(generator, torch.Generator):
        raise UserError(
            f"generator must be a torch.Generator of random numbers, not a {type(generator).__name__}. "
            "Pass a generator network's samples as fake."
        )
    # A policy need not see these many small calls, but a tensor subclass and a batch of tasks must.
    is_plain = {type(real), type(fake)} <= _PLAIN and not torch_private.transforms_active()
    with torch_private.unintercepted() if is_plain else nullcontext():
        samples = _checked_samples(kind, {"real": real, "fake": fake})
        real, fake = samples[0], samples[-1]
        # Under autocast the generator's samples are narrower than the real ones.
        noise = draw_noise(kind, real, torch.promote_types(real.dtype, fake.dtype), generator)
        points = mix_points(kind, real, fake, noise)
    penalty, norms, scores = penalty_at(critic, points, kind=kind, args=args, kwargs=kwargs, patches=patches)
    extras = [norms] * bool(return_norms) + [scores] * bool(return_scores)
    return (penalty, *extras) if extras else penalty


def penalty_at(
    critic: Callable[..., Any],
    points: Tensor,
    *,
    kind: str,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    patches: str = "sum",
) -> tuple[Tensor, Tensor, Any]:
    """The penalty, each sample's norm and the critic's result, at points from `mix_points`."""
    differentiable = torch.is_grad_enabled()
    data_parallel = differentiable and _is_data_parallel(critic)
    with library_call(critic, exact=is_exact()), recording():
        points.requires_grad_()
        first = torch_private.next_node_number()
        count, copy = points.shape[0], points.clone()  # The critic's first layer may work in place.
        if args or kwargs:
            args, kwargs = recordable(map_tensors(_as_condition, (tuple(args), dict(kwargs or {}))))
        # A batch of tasks must fold each call before the policy, which it has entered already, sees it.
        with nullcontext() if torch_private.transforms_active() and entered_policies() else Policy.current():
            coupled: list[str] = []
            with watching_coupling(points, coupled):
                forward = partial(critic, copy, *args, **(kwargs or {}))
                result = for_second_order(forward) if differentiable else forward()
            scores, divisor = _joined(outputs_in(result), count, patches)
            if coupled:
                warnings.warn(describe_coupling(coupled), PolicyWarning, stacklevel=3)
            gradient = input_gradient(scores, points, create_graph=differentiable)
        # Many small calls, none of which a policy needs to see.
        with torch_private.unintercepted():
            if differentiable and Policy.current().route != "stock" and not torch_private.transformed():
                gradient = without_flat_slopes(gradient, points, first)
            flat = gradient.reshape(count, -1)
            penalty, norms = _cost(flat / divisor if patches == "mean" else flat, kind)
        if data_parallel:
            # It averages only once every parameter has a gradient, and a penalty gives the last bias none.
            penalty = penalty + scores.reshape(-1)[:0].sum()
        return penalty, norms.detach(), result if differentiable else map_tensors(Tensor.detach, result)


def _cost(flat: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    if kind in ("r1", "r2"):
        # Not the square of the norm, which would lose the curvature at zero.
        return flat.square().sum(dim=1).mean(), _sample_norms(flat.detach())
    norms = _sample_norms(flat)
    excess = (norms - 1).clamp(min=0) if kind == "one_sided" else norms - 1
    return excess.square().mean(), norms


def _is_data_parallel(critic: object) -> bool:
    if not (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return False
    wrappers = [module for module in modules_behind([critic]) if isinstance(module, DistributedDataParallel)]
    if any(wrapper.static_graph for wrapper in wrappers):
        raise UserError(
            "DistributedDataParallel with static_graph=True takes a penalty's input gradient for the step's "
            "backward pass, and then does not average the real one. Pass static_graph=False."
        )
    return bool(wrappers)


def draw_noise(
    kind: str, real: Tensor, dtype: torch.dtype, generator: torch.Generator | None
) -> list[Tensor]:
    """The uniform numbers that `mix_points` needs for all of `real`."""
    shares = (real.shape[0],) + (1,) * (real.ndim - 1)
    shapes = [] if kind in ("r1", "r2") else [shares, real.shape] if kind == "dragan" else [shares]
    device = real.device if generator is None else generator.device
    # Given a generator, even None, `rand` takes no symbolic size.
    source: dict[str, Any] = {} if generator is None else {"generator": generator}
    with recording():
        drawn = [torch.rand(shape, dtype=dtype, device=device, **source) for shape in shapes]
        return drawn if generator is None else upload(drawn, real.device)  # type: ignore[no-any-return]


def mix_points(
    kind: str, real: Tensor, fake: Tensor, noise: list[Tensor], rows: slice = slice(None)
) -> Tensor:
    """Where the gradient is taken, as a new tensor outside any graph.

    These are `rows` of the points for all of `real`, whatever the rows. `fake` holds those rows alone.
    """
    with recording():
        real, fake = real.detach(), fake.detach()
        if kind in ("r1", "r2"):
            return recordable(real[rows] if kind == "r1" else fake)  # type: ignore[no-any-return]
        share = noise[0][rows]
        if kind == "dragan":
            return real[rows] + share * (0.5 * real.std(correction=0)) * noise[1][rows]
        return torch.lerp(fake.to(share.dtype), real[rows].to(share.dtype), share)


def _as_condition(tensor: Tensor) -> Tensor:
    """Any computed tensor may have come from the generator."""
    return tensor.detach() if tensor.requires_grad and not isinstance(tensor, nn.Parameter) else tensor


def _sample_norms(flat: Tensor) -> Tensor:
    """Each row's Euclidean norm, whose derivatives of every order are zero at zero."""
    largest = torch.linalg.vector_norm(flat.detach(), math.inf, dim=1, keepdim=True)
    vanishes = largest < torch.finfo(flat.dtype).tiny
    # Scaled, so that squares neither overflow nor vanish. An epsilon under the root would bias the norm.
    scaled = torch.addcdiv(vanishes.to(flat.dtype), flat, largest + vanishes)
    return (torch.linalg.vector_norm(scaled, dim=1, keepdim=True) * largest.masked_fill(vanishes, 0)).view(-1)


def _checked_samples(kind: str, given: dict[str, Tensor | None]) -> list[Tensor]:
    """The samples that a penalty of this `kind` reads."""
    needed = []
    for name in _NEEDS[kind]:
        samples = given[name]
        if samples is None:
            raise UserError(f"The {kind} penalty needs {name} samples. Pass them as {name}=.")
        if not isinstance(samples, Tensor):
            raise UserError(f"{name} must be a tensor of samples, not a {type(samples).__name__}.")
        if not samples.is_floating_point():
            raise UserError(f"{name} must be floating point, but it is {samples.dtype}.")
        if samples.ndim == 0 or samples.numel() == 0:
            raise UserError(
                f"{name} must hold samples along a first axis, but has shape {tuple(samples.shape)}."
            )
        needed.append(samples)
    real, fake = needed[0], needed[-1]
    if real.shape != fake.shape:
        raise UserError(
            f"real and fake must have the same shape, but they have {tuple(real.shape)} and "
            f"{tuple(fake.shape)}. Generate one fake sample for each real one."
        )
    if real.device != fake.device:
        raise UserError(
            f"real and fake must be on one device, but they are on {real.device} and {fake.device}."
        )
    return needed


def outputs_in(scores: Any) -> list[Tensor]:
    """The tensors of scores in what a critic returns."""
    found = [scores] if isinstance(scores, Tensor) else split_tensors(scores)[0]
    if not (outputs := [x for x in found if x is scores or (x.is_floating_point() and x.numel())]):
        raise UserError(
            "The critic must return a tensor of scores, or a list or dict of them. "
            f"Its {type(scores).__name__} holds none."
        )
    return outputs


def _joined(outputs: list[Tensor], count: int, patches: str) -> tuple[Tensor, int]:
    """One tensor of scores, and what its sum is divided by to give the sum of the samples' scores."""
    for output in outputs:
        # `squeeze()` takes the first axis off a batch of one, and `view(-1)` merges patches into it.
        if count > 1 and (output.ndim == 0 or output.shape[0] % count):
            raise UserError(
                f"The critic must return a score for each of the {count} samples, but its output has shape "
                f"{tuple(output.shape)}. Do not average over the batch."
            )
    most = max(output.numel() for output in outputs)
    divisor = len(outputs) * most // count if patches == "mean" else 1
    if len(outputs) == 1:
        return outputs[0], divisor
    # In a mean, a coarse scale counts as much as a fine one.
    parts = [x.reshape(-1) * (most / x.numel() if patches == "mean" else 1) for x in outputs]
    return torch.cat(parts), divisor
