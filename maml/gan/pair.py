"""A generator with its critic, and their adversarial losses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from maml.errors import UserError

LOSSES = ("wasserstein", "non_saturating")


def critic_loss(kind: str, real_scores: Tensor, fake_scores: Tensor) -> Tensor:
    """The mean over fake scores plus the mean over real ones, without a penalty.

    The Wasserstein loss is minus the critic's estimate of the distance. The non-saturating one is the
    logistic loss of telling real from fake.
    """
    return _cost_of_low(kind, real_scores) + _cost_of_low(kind, -_widened(fake_scores))


def generator_loss(kind: str, fake_scores: Tensor) -> Tensor:
    """The mean cost of the fakes' not being taken for real."""
    return _cost_of_low(kind, fake_scores)


def _cost_of_low(kind: str, scores: Tensor) -> Tensor:
    if kind not in LOSSES:
        raise UserError(f"There is no adversarial loss {kind!r}. Choose one of {', '.join(LOSSES)}.")
    scores = _widened(scores)
    return -scores.mean() if kind == "wasserstein" else F.softplus(-scores).mean()


def _widened(scores: Tensor) -> Tensor:
    if not isinstance(scores, Tensor):
        raise UserError(f"The critic must return a tensor of scores, not a {type(scores).__name__}.")
    return scores.to(torch.promote_types(scores.dtype, torch.float32))


# Samples per call where no gradient is needed. A constant, so that a sample does not depend on the count.
_CHUNK = 256


@dataclass
class Pair:
    generator: nn.Module
    critic: nn.Module
    #: The shapes of one latent and of one sample.
    latent: tuple[int, ...]
    shape: tuple[int, ...]
    #: The names of the classes that both networks are told. Empty if they are not conditional.
    classes: tuple[str, ...]

    def conditions(self, labels: Tensor) -> tuple[Tensor, ...]:
        """What both networks take after their first argument."""
        return (labels,) if self.classes else ()

    def draw_latents(self, count: int, random: torch.Generator) -> Tensor:
        return torch.randn((count, *self.latent), generator=random, device="cpu")

    def generate(self, latents: Tensor, labels: Tensor) -> Tensor:
        try:
            samples = self.generator(latents, *self.conditions(labels))
        except RuntimeError as error:  # It may as well be a fault in the user's code, so keep the traceback.
            error.add_note(f"The generator got latents of shape {tuple(latents.shape)}; see model.latent.")
            raise
        if not isinstance(samples, Tensor) or samples.shape != (len(latents), *self.shape):
            found = f"shape {tuple(samples.shape)}" if isinstance(samples, Tensor) else type(samples).__name__
            raise UserError(
                f"The generator must return a tensor of shape {(len(latents), *self.shape)}, like the data, "
                f"but it returned {found}. Change the generator, or data.size and data.channels."
            )
        return samples

    def score(self, samples: Tensor, labels: Tensor) -> Tensor:
        # A copy, as the critic's first layer may work in place.
        return self.critic(samples.clone(), *self.conditions(labels))  # type: ignore[no-any-return]

    def size_lazy_layers(self, device: torch.device) -> None:
        """Lazy layers get their weights in a first call. In eval mode, that call moves no statistics."""
        modules = [*self.generator.modules(), *self.critic.modules()]
        if not any(isinstance(module, LazyModuleMixin) for module in modules):
            return
        labels = self.each_class_in_turn(2).to(device)
        with in_eval_mode(self.generator), in_eval_mode(self.critic), torch.no_grad():
            self.score(self.generate(torch.randn((2, *self.latent), device=device), labels), labels)

    def stream_samples(
        self,
        labels: Tensor,
        random: torch.Generator,
        device: torch.device,
        choose: Callable[[int], range] = range,
    ) -> Iterator[Tensor]:
        """One float32 CPU sample per label, in chunks. Given their number, `choose` names those to make."""
        chunks = labels.split(_CHUNK)
        chosen = choose(len(chunks))
        for index, chunk in enumerate(chunks):
            latents = self.draw_latents(_CHUNK, random)[: len(chunk)]
            if index not in chosen:
                continue
            with torch.no_grad():
                samples = self.generate(latents.to(device), chunk.to(device))
            yield samples.float().cpu().contiguous()

    def each_class_in_turn(self, count: int) -> Tensor:
        return torch.arange(count, device="cpu") % max(1, len(self.classes))


@contextmanager
def in_eval_mode(network: nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in network.modules()}
    try:
        network.eval()
        yield
    finally:
        for module, training in modes.items():
            module.training = training
