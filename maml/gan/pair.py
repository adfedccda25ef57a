"""A generator with its critic, and their adversarial losses."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.lazy import LazyModuleMixin

from maml.errors import UserError
from maml.gan.augment import augment
from maml.gan.penalty import outputs_in
from maml.ops.norm.channelwise import wide_dtype

LOSSES = ("wasserstein", "non_saturating", "relativistic")


def critic_loss(kind: str, real_scores: Any, fake_scores: Any) -> Tensor:
    """Without a penalty. Each output of a critic that has several counts the same.

    The Wasserstein loss is minus the critic's estimate of the distance. The non-saturating one is the
    logistic loss of telling real from fake, and the relativistic one that of ranking each pair.
    """
    reals, fakes = _widened(real_scores), _widened(fake_scores)
    if kind == "relativistic":
        return _cost_of_low(kind, [real - fake for real, fake in zip(reals, fakes, strict=True)])
    return _cost_of_low(kind, reals) + _cost_of_low(kind, [-fake for fake in fakes])


def generator_loss(kind: str, fake_scores: Any, real_scores: Any = None) -> Tensor:
    """The mean cost of the fakes' not being taken for real. Only the relativistic loss needs real ones."""
    if kind == "relativistic":
        return critic_loss(kind, fake_scores, real_scores)
    return _cost_of_low(kind, _widened(fake_scores))


def sample_scores(scores: Any, count: int = 1) -> Tensor:
    """The mean score of each of `count` equal parts of the batch."""
    return _mean([output.reshape(count, -1).mean(dim=1) for output in _widened(scores)])


def _cost_of_low(kind: str, outputs: list[Tensor]) -> Tensor:
    return _mean([-x.mean() if kind == "wasserstein" else F.softplus(-x).mean() for x in outputs])


def _mean(terms: list[Tensor]) -> Tensor:
    return terms[0] if len(terms) == 1 else torch.stack(terms).mean(dim=0)


def _widened(scores: Any) -> list[Tensor]:
    return [output.to(wide_dtype(output)) for output in outputs_in(scores)]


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

    def networks(self) -> nn.Module:
        """Both, under the names that a checkpoint has."""
        return nn.ModuleDict({"generator": self.generator, "critic": self.critic})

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
                f"but it returned {found}. Change the generator, or data.size and data.channels. "
                "For items with two axes, data.images says whether they get a third."
            )
        return samples

    def score(self, samples: Tensor, labels: Tensor, draws: Tensor | None = None) -> Any:
        # A copy, as the critic's first layer may work in place.
        return self.critic_through(draws)(samples.clone(), *self.conditions(labels))

    def critic_through(self, draws: Tensor | None) -> Callable[..., Any]:
        """The critic behind the augmentation that `draws` decide, if any."""
        critic = self.critic
        return critic if draws is None else lambda images, *labels: critic(augment(images, draws), *labels)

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
        given: Tensor | None = None,
    ) -> Iterator[Tensor]:
        """One float32 CPU sample per label, in chunks. Given their number, `choose` names those to make.

        The latents are those `given`, or else random.
        """
        chunks = labels.split(_CHUNK)
        chosen = choose(len(chunks))
        for index, chunk in enumerate(chunks):
            latents = self.draw_latents(_CHUNK, random) if given is None else given[index * _CHUNK :]
            if index not in chosen:
                continue
            with torch.no_grad():
                samples = self.generate(latents[: len(chunk)].to(device), chunk.to(device))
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
