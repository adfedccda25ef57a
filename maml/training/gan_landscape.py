"""The critic's loss with its penalty, on fixed samples."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from maml.functional.weights import Rebindable
from maml.gan.losses import critic_loss
from maml.training.landscape import Landscape, repeating
from maml.training.randomness import seeded, stream

if TYPE_CHECKING:
    from maml.training.gan_job import GanJob


def critic_landscape(job: "GanJob", count: int, *, seed: int, split: str = "train") -> Landscape:
    """On ``count`` real samples, and as many from the generator that the critic is trained against."""
    pair, algorithm = job.pair, job.algorithm
    generator = Rebindable(pair.generator)
    with seeded(job.device, seed, "landscape samples"), torch.no_grad():
        real, labels, latents = job.draw(getattr(job.data, split), count, stream(seed, "landscape"))
        # In train mode, as the critic meets it, but on copies of the buffers that this moves.
        fake = generator.run({}, generator.copy_buffers(), lambda: pair.generate(latents, labels))

    def loss(critic: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        real, fake, labels = batch  # The critic is the pair's own, with other weights bound.
        scores = (pair.score(samples, labels) for samples in (real, fake))
        adversarial = critic_loss(algorithm.loss, *scores)
        if not algorithm.penalty_weight:
            return adversarial
        # A lazy penalty has this weight on average.
        penalty, _ = job.penalty(real, fake, labels, stream(seed, "landscape penalty"))
        return adversarial + algorithm.penalty_weight * penalty

    return Landscape(pair.critic, repeating(loss, job.device, seed), (real, fake, labels))
