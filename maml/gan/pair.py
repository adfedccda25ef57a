"""A generator and a critic, with what it takes to call them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from maml.errors import UserError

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
        samples = self.generator(latents, *self.conditions(labels))
        if not isinstance(samples, Tensor) or samples.shape != (len(latents), *self.shape):
            found = f"shape {tuple(samples.shape)}" if isinstance(samples, Tensor) else type(samples).__name__
            raise UserError(
                f"The generator must return a tensor of shape {(len(latents), *self.shape)}, like the data, "
                f"but it returned {found}. Change the generator, or data.size and data.channels."
            )
        return samples

    def score(self, samples: Tensor, labels: Tensor) -> Tensor:
        return self.critic(samples, *self.conditions(labels))  # type: ignore[no-any-return]

    def stream_samples(
        self, labels: Tensor, random: torch.Generator, device: torch.device
    ) -> Iterator[Tensor]:
        """One float32 CPU sample per label, in chunks."""
        for chunk in labels.split(_CHUNK):
            latents = self.draw_latents(_CHUNK, random)[: len(chunk)]
            with torch.no_grad():
                samples = self.generate(latents.to(device), chunk.to(device))
            yield samples.float().cpu().contiguous()

    def each_class_in_turn(self, count: int) -> Tensor:
        return torch.arange(count, device="cpu") % max(1, len(self.classes))
