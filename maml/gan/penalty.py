"""The gradient penalty of WGAN-GP."""

from collections.abc import Callable

import torch
from torch import Tensor

from maml.errors import UserError
from maml.functional.grad_mode import recording
from maml.policy.policy import Policy


def gradient_penalty(critic: Callable[[Tensor], Tensor], real: Tensor, fake: Tensor) -> Tensor:
    """The mean of (norm of the critic's input gradient - 1)^2, at random points between real and fake.

    From Gulrajani et al., "Improved Training of Wasserstein GANs" (2017), who multiply it by 10. It
    can be differentiated to any order in the critic's weights, and not at all in `real` or `fake`.

    Args:
        critic: Any callable that scores each sample on its own, so no batch norm in train mode. It is
            called once, as it is. Several scores for one sample are summed.
        real: Samples of any rank, along the first axis.
        fake: Samples of the same shape.

    Example:
        >>> gradient_penalty(lambda x: 3 * x[:, 0], torch.randn(8, 2), torch.randn(8, 2))
        tensor(4.)
    """
    _check_arguments(critic, real, fake)
    differentiable = torch.is_grad_enabled()
    with recording(), Policy.current():
        points = _between(real.detach(), fake.detach()).requires_grad_()
        # A copy, as the critic's first layer may work in place.
        scores = critic(points.clone())
        _check_scores(scores, len(points))
        gradient = None
        if scores.requires_grad:
            (gradient,) = torch.autograd.grad(
                scores.sum(), points, create_graph=differentiable, allow_unused=True
            )
        if gradient is None:
            raise UserError(
                "The critic's scores do not depend on its input. Look for detach() or no_grad() in it."
            )
        return (_sample_norms(gradient) - 1).square().mean()


def _between(real: Tensor, fake: Tensor) -> Tensor:
    # Under autocast the generator's samples are narrower than the real ones.
    dtype = torch.promote_types(real.dtype, fake.dtype)
    share = torch.rand((len(real),) + (1,) * (real.ndim - 1), dtype=dtype, device=real.device)
    return torch.lerp(fake.to(dtype), real.to(dtype), share)


def _sample_norms(gradient: Tensor) -> Tensor:
    """Each sample's Euclidean norm, whose derivatives of every order are zero at zero."""
    flat = gradient.reshape(len(gradient), -1).to(torch.promote_types(gradient.dtype, torch.float32))
    largest = flat.detach().abs().amax(dim=1)
    vanishes = largest < torch.finfo(flat.dtype).tiny
    # Scaled, so that squares neither overflow nor vanish. An epsilon under the root would bias the norm.
    scale = largest.masked_fill(vanishes, 1)
    squares = (flat / scale[:, None]).square().sum(dim=1)
    return (scale * squares.masked_fill(vanishes, 1).sqrt()).masked_fill(vanishes, 0)


def _check_arguments(critic: object, real: Tensor, fake: Tensor) -> None:
    if not callable(critic):
        raise UserError(f"The critic must be a module or a function, not a {type(critic).__name__}.")
    for name, samples in (("real", real), ("fake", fake)):
        if not isinstance(samples, Tensor):
            raise UserError(f"{name} must be a tensor of samples, not a {type(samples).__name__}.")
        if not samples.is_floating_point():
            raise UserError(f"{name} must be floating point, but it is {samples.dtype}.")
    if real.shape != fake.shape:
        raise UserError(
            f"real and fake must have the same shape, but they have {tuple(real.shape)} and "
            f"{tuple(fake.shape)}. Generate one fake sample for each real one."
        )
    if real.device != fake.device:
        raise UserError(
            f"real and fake must be on one device, but they are on {real.device} and {fake.device}."
        )
    if real.ndim == 0 or real.numel() == 0:
        raise UserError(
            f"real and fake must hold samples along a first axis, but have shape {tuple(real.shape)}."
        )


def _check_scores(scores: object, count: int) -> None:
    if not isinstance(scores, Tensor):
        raise UserError(
            f"The critic must return a tensor of scores, not a {type(scores).__name__}. "
            "Pass a function that picks them, such as lambda x: critic(x)[0]."
        )
    # `squeeze()` takes the first axis off a batch of one, and `view(-1)` merges patches into it.
    if count > 1 and (scores.ndim == 0 or len(scores) % count):
        raise UserError(
            f"The critic must return a score for each of the {count} samples, but its output has shape "
            f"{tuple(scores.shape)}. Do not average over the batch."
        )
