"""Training a GAN as a job for the loop, with its scores and its critic's landscape."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from itertools import chain
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from maml.data.sampling.episodes import Units
from maml.data.sampling.samples import Sampler, SampleSet
from maml.errors import UserError
from maml.functional.profiling import phase
from maml.functional.weights import Rebindable, copy_module
from maml.gan.augment import DRAWS
from maml.gan.pair import LOSSES, Pair, critic_loss, generator_loss, in_eval_mode, sample_scores
from maml.gan.penalty import KINDS, draw_noise, mix_points, penalty_at
from maml.randomness import seeded, stream
from maml.training.buffers import SavedBuffers
from maml.training.distributed.processes import ALONE, Processes, Share
from maml.training.job import Evaluation, Job, stack_metrics
from maml.training.jobs.gan_scores import Compared, score_samples
from maml.training.landscape import Landscape, repeating
from maml.training.updates import Checks, Updater
from maml.trees import upload
from maml.validation import Count, Fraction, NonNegative, Range

_PICTURED_IMAGES = 64
_PICTURED_POINTS = 1024
_SHOWN_TO_CRITIC = 256
# Batch norm has no statistics for one sample.
_SMALLEST_SHARE = 2
# The kinds of `gradient_penalty` that each choice adds up.
_PENALTIES = {**{kind: (kind,) for kind in KINDS}, "r1_r2": ("r1", "r2")}


@dataclass
class GanAlgorithm:
    name: str
    loss: Annotated[str, LOSSES]
    penalty: Annotated[str, tuple(_PENALTIES)]
    penalty_weight: NonNegative
    #: Above 1, the penalty gets an update of its own after every so many of the critic's.
    penalty_every: Count
    critic_steps: Annotated[int, Range(1, 1_000)]
    #: How much of the averaged generator a step keeps. At 0 it is the generator itself.
    average: Fraction
    augment: bool = False


Draws = tuple[Tensor | None, Tensor | None, Tensor | None]
_PLAIN: Draws = (None, None, None)


class _Batch(NamedTuple):
    """All that is drawn for one update: the whole real batch, and this process's labels and latents."""

    real: Tensor
    labels: Tensor
    latents: Tensor
    #: For the penalty, or None if none is due.
    noise: list[Tensor] | None
    #: How this process's real samples, fake ones and points between are augmented, if they are.
    draws: Draws


Metrics = dict[str, Tensor]
Rate = float | Tensor


@dataclass(kw_only=True)
class GanJob(Job):
    """Trains ``pair``, which is on ``device`` already. Scores and pictures are of the averaged generator."""

    pair: Pair
    generator_updater: Updater
    critic_updater: Updater
    data: SampleSet
    algorithm: GanAlgorithm
    batch_size: int
    validation_samples: int
    test_samples: int
    #: If given, the networks see the data standardised, and it is scored so.
    units: Units | None = None
    averaged: Pair = field(init=False)

    unit = "samples"
    divergence_advice = "Lower optimizer.lr, or raise algorithm.penalty_weight."

    def __post_init__(self) -> None:
        self.processes.copy_first(self.pair.generator)
        self.processes.copy_first(self.pair.critic)
        frozen = copy_module(self.pair.generator).eval().requires_grad_(False)
        self.averaged = replace(self.pair, generator=frozen)
        self._compiled_step = self.compiled(self._learn, "the step", whole=True)
        self._compiled_critic = self.compiled(self._critic_passes, "the critic's update")
        self._compiled_penalty = self.compiled(self._penalty_passes, "the penalty's update")
        self._compiled_generator = self.compiled(self._generator_passes, "the generator's update")

    @property
    def units_per_step(self) -> int:
        return self.batch_size * self.algorithm.critic_steps

    @property
    def description(self) -> str:
        sizes = " and ".join(
            f"{type(network).__name__} with {sum(p.numel() for p in network.parameters()):,}"
            for network in (self.pair.generator, self.pair.critic)
        )
        classes = f", {len(self.pair.classes)} classes" if self.pair.classes else ""
        remarks = ", augmented" * self.algorithm.augment + ", standardised" * (self.units is not None)
        return f"{self.algorithm.name} on {self.data.label}{remarks}: {sizes} parameters{classes}"

    @property
    def numbers_drawn(self) -> int:
        return self.batch_size * math.prod(self.data.shape)

    def launch(self, step: int) -> tuple[Metrics, Checks]:
        random, algorithm = stream(self.seed, "train", step), self.algorithm
        turns = range((step - 1) * algorithm.critic_steps, step * algorithm.critic_steps)
        due = [algorithm.penalty_weight > 0 and turn % algorithm.penalty_every == 0 for turn in turns]
        batches = [self._draw_batch(random, penalised=flag) for flag in (*due, False)]
        updaters = self.critic_updater, self.generator_updater
        for updater in updaters:
            updater.clear()
        metrics, checks = self._compiled_step(batches, *(updater.rate(step) for updater in updaters))
        with phase("optimiser"):
            checks.settle_if_urgent()
        with phase("averaging"):
            self._average(step, checks.failed() if checks.updates else None)
        return metrics, checks

    def validate(self) -> Evaluation:
        evaluation = self.score(self.compared("validation", self.validation_samples), with_controls=False)
        random = stream(self.seed, "gradient norms")
        real, labels, latents = self.draw(self.data.validation, _SHOWN_TO_CRITIC, random)
        noise, seen = self.draw_noise(real, random), self.draw(self.data.train, _SHOWN_TO_CRITIC, random)[:2]
        with self._looking():
            fake = self.averaged.generate(latents, labels)
            norms = self.penalty(real, fake, labels, noise)[1]
            # A critic that memorises scores its training data above the rest.
            sets = {"training": seen, "held_out": (real, labels), "generated": (fake, labels)}
            scores = {
                f"critic_on_{name}": sample_scores(self.pair.score(*batch)).mean().item()
                for name, batch in sets.items()
            }
        histograms = {"input_gradient_norms": norms.float().cpu()}
        return replace(evaluation, metrics=evaluation.metrics | scores, histograms=histograms)

    def test(self) -> Evaluation:
        return self.score(self.compared("test", self.test_samples), with_controls=True)

    def pictures(self) -> dict[str, Tensor]:
        # Importing matplotlib takes half a second, which the first step should not wait for.
        from maml.training.jobs.pictures import draw_contours, draw_grid, draw_side_by_side, is_images

        random, pair = stream(self.seed, "pictures"), self.averaged
        if is_images(pair.shape):
            columns = len(pair.classes) if 2 <= len(pair.classes) <= 16 else 8
            labels = pair.each_class_in_turn(_PICTURED_IMAGES // 8 * columns)
            return {"samples": draw_grid(self._samples(labels, random), columns)}
        real, labels = self.data.validation.sample(_PICTURED_POINTS, random)
        fake = self._samples(labels, random)
        real, fake = real.double(), (self.units.restore(fake) if self.units else fake).double()
        if pair.shape != (2,) or self.data.columns:
            return {"samples": draw_side_by_side(real, fake, self.data.columns, self.data.label)}

        def critic(points: Tensor) -> Tensor:
            # A conditional critic is shown for the class of the nearest real point.
            nearest = labels[torch.cdist(points, real.float()).argmin(dim=1)] if pair.classes else labels
            with self._looking():
                scores = pair.score(self._standard(points).to(self.device), nearest.to(self.device))
            return sample_scores(scores, len(points)).cpu()

        return {"samples": draw_contours(real, fake, critic, self.data.label)}

    def landscapes(self) -> list[Landscape]:
        return [critic_landscape(self, self.batch_size, seed=self.seed)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self.averaged.networks().state_dict(),
            "unaveraged_generator": self.pair.generator.state_dict(),
            "generator_optimizer": self.generator_updater.optimizer.state_dict(),
            "critic_optimizer": self.critic_updater.optimizer.state_dict(),
            # So that sampling needs no data.
            "data": {
                "shape": list(self.data.shape),
                "classes": list(self.data.classes),
                "size": self.data.train.size,
                **({"columns": list(self.data.columns)} if self.data.columns else {}),
                **({"units": asdict(self.units)} if self.units else {}),
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        data = state.get("data", {})
        if (columns := tuple(data.get("columns", ()))) != self.data.columns:
            raise UserError(
                f"The run has the columns {list(columns)}, and {self.data.name} has "
                f"{list(self.data.columns)}. Put them in the run's order, or set data.ignore_columns."
            )
        self.units = Units.read(data)  # Changed data must not move them.
        self.averaged.networks().load_state_dict(state["model"])
        self.pair.generator.load_state_dict(state["unaveraged_generator"])
        self.generator_updater.load_state_dict(state["generator_optimizer"])
        self.critic_updater.load_state_dict(state["critic_optimizer"])

    def draw(self, sampler: Sampler, count: int, random: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Real samples, their labels, and a latent for each."""
        with phase("sampling"):
            real, labels = sampler.sample(count, random)
            latents = self.pair.draw_latents(count, random)
            return upload((self._standard(real), labels, latents), self.device)  # type: ignore[no-any-return]

    def _standard(self, samples: Tensor) -> Tensor:
        return self.units.standardise(samples) if self.units else samples

    @contextmanager
    def _looking(self) -> Iterator[None]:
        """In eval mode, so that validating moves no buffer of the critic's."""
        with in_eval_mode(self.pair.critic), self.computing(), torch.no_grad():
            yield

    def draw_noise(self, real: Tensor, random: torch.Generator) -> list[Tensor]:
        return draw_noise(_PENALTIES[self.algorithm.penalty][0], real, real.dtype, random)

    def draw_augmentation(self, count: int, random: torch.Generator, rows: slice = slice(None)) -> Draws:
        if not self.algorithm.augment:
            return _PLAIN
        draws = torch.rand((len(_PLAIN), count, DRAWS), generator=random, device="cpu")
        return upload(tuple(part[rows] for part in draws), self.device)  # type: ignore[no-any-return]

    def penalty(
        self,
        real: Tensor,
        fake: Tensor,
        labels: Tensor,
        noise: list[Tensor],
        draws: Draws = _PLAIN,
        rows: slice = slice(None),
    ) -> tuple[Tensor, Tensor, dict[str, Any]]:
        """On ``rows`` of the batch ``real``. The other tensors hold those rows alone.

        Gives the penalty, the norms, and the critic's scores by the kind of penalty that took them.
        """
        found = {}
        for kind in _PENALTIES[self.algorithm.penalty]:
            critic = self.pair.critic_through(draws[{"r1": 0, "r2": 1}.get(kind, 2)])
            points = mix_points(kind, real, fake, noise, rows)
            found[kind] = penalty_at(
                critic, points, kind=kind, args=self.pair.conditions(labels), patches="mean"
            )
        penalties, norms, scores = zip(*found.values(), strict=True)
        return sum(penalties[1:], penalties[0]), torch.cat(norms), dict(zip(found, scores, strict=True))

    def critic_terms(self, batch: _Batch, fake: Tensor, rows: slice = slice(None)) -> Metrics:
        """The critic's loss, and the penalty if the batch has noise for it, with what is logged of them."""
        (real, labels, _, noise, draws), terms = batch, {}
        scores: dict[str, Any] = {}
        if noise is not None:
            with phase("penalty"):
                penalty, norms, scores = self.penalty(real, fake, labels, noise, draws, rows)
            terms = {"penalty": penalty, "input_gradient_norm": norms.mean()}
        with phase("critic"):
            # R1 and R2 have scored these very samples.
            of_real = scores["r1"] if "r1" in scores else self.pair.score(real[rows], labels, draws[0])
            of_fake = scores["r2"] if "r2" in scores else self.pair.score(fake, labels, draws[1])
            loss = critic_loss(self.algorithm.loss, of_real, of_fake)
            with torch.no_grad():
                distance = sample_scores(of_real).mean() - sample_scores(of_fake).mean()
        return {"critic_loss": loss, "wasserstein": distance} | terms

    @property
    def _share(self) -> Share:
        return self.processes.share(self.batch_size, least=_SMALLEST_SHARE)

    def _draw_batch(self, random: torch.Generator, *, penalised: bool) -> _Batch:
        """All processes draw alike. A fake sample has its real partner's class, as the points between do."""
        (real, labels, latents), rows = self.draw(self.data.train, self.batch_size, random), self._share.rows
        with phase("sampling"):
            noise = self.draw_noise(real, random) if penalised else None
            draws = self.draw_augmentation(self.batch_size, random, rows)
            return _Batch(real, labels[rows], latents[rows], noise, draws)

    def _learn(
        self, batches: list[_Batch], critic_rate: Rate, generator_rate: Rate
    ) -> tuple[Metrics, Checks]:
        """All of a step that can be compiled: whatever varies comes in as a tensor, and no value is read."""
        checks = Checks()
        history = [self._update_critic(batch, critic_rate, checks) for batch in batches[:-1]]
        buffers = self._start(self.generator_updater)
        metrics = self._compiled_generator(batches[-1])
        metrics, _ = self._descend(self.generator_updater, generator_rate, metrics, buffers, checks)
        with phase("logging"):
            means = {name: values.mean() for name, values in stack_metrics(history).items()}
        return means | metrics, checks

    def _update_critic(self, batch: _Batch, rate: Rate, checks: Checks) -> Metrics:
        updater, lazy = self.critic_updater, self.algorithm.penalty_every > 1
        buffers = self._start(updater)
        metrics, fake = self._compiled_critic(batch._replace(noise=None) if lazy else batch)
        metrics, norm = self._descend(updater, rate, metrics, buffers, checks)
        if lazy and batch.noise is not None:
            buffers = self._start(updater)
            metrics |= self._descend(updater, rate, self._compiled_penalty(batch, fake), buffers, checks)[0]
        # The progress line shows them in this order.
        adversarial = metrics.pop("critic_loss")
        return metrics | {"critic_loss": adversarial, "critic_gradient_norm": norm}

    def _critic_passes(self, batch: _Batch) -> tuple[Metrics, Tensor]:
        with self.computing():
            with phase("critic"), torch.no_grad():
                fake = self.pair.generate(batch.latents, batch.labels)
            terms = self.critic_terms(batch, fake, self._share.rows)
        loss = terms["critic_loss"]
        if "penalty" in terms:
            loss = loss + self.algorithm.penalty_weight * terms["penalty"]
        _backward(loss, self.critic_updater)
        return {name: term.detach() for name, term in terms.items()}, fake

    def _penalty_passes(self, batch: _Batch, fake: Tensor) -> Metrics:
        real, labels, _, noise, draws = batch
        with phase("penalty"), self.computing():
            penalty, norms, _ = self.penalty(real, fake, labels, noise or [], draws, self._share.rows)
        _backward(self.algorithm.penalty_weight * self.algorithm.penalty_every * penalty, self.critic_updater)
        return {"penalty": penalty.detach(), "input_gradient_norm": norms.mean()}

    def _generator_passes(self, batch: _Batch) -> Metrics:
        pair, (real, labels, latents, _, draws), of_real = self.pair, batch, None
        with phase("generator"), self.computing():
            of_fake = pair.score(pair.generate(latents, labels), labels, draws[1])
            if self.algorithm.loss == "relativistic":
                with torch.no_grad():
                    of_real = pair.score(real[self._share.rows], labels, draws[0])
            loss = generator_loss(self.algorithm.loss, of_fake, of_real)
        _backward(loss, self.generator_updater)
        return {"generator_loss": loss.detach()}

    def _start(self, updater: Updater) -> SavedBuffers:
        """An update of either network runs both."""
        updater.clear()
        return SavedBuffers(self.pair.generator, self.pair.critic)

    def _descend(
        self, updater: Updater, rate: Rate, metrics: Metrics, buffers: SavedBuffers, checks: Checks
    ) -> tuple[Metrics, Tensor]:
        return updater.apply(rate, metrics, buffers, checks, self.processes, self._share.weight)

    def _average(self, step: int, failed: Tensor | None) -> None:
        """``failed`` is given if only the device knows whether the step counts."""
        # A shorter memory at first, or the initial weights would linger.
        kept = min(self.algorithm.average, step / (step + 9))
        current, means = self.pair.generator.state_dict(), self.averaged.generator.state_dict()
        # Loading is what tells a module its extra state, and it moves a tied weight only once.
        for name, mean in means.items():
            if isinstance(mean, Tensor) and mean.is_floating_point():
                current[name] = mean.lerp(current[name], 1 - kept)
            if failed is not None and isinstance(mean, Tensor) and mean.is_cuda:
                current[name] = torch.where(failed, mean, current[name])
        self.averaged.generator.load_state_dict(current)

    def _samples(self, labels: Tensor, random: torch.Generator, makers: Processes = ALONE) -> Tensor:
        with self.computing():
            own = list(self.averaged.stream_samples(labels, random, self.device, makers.own))
        return torch.cat(list(chain(*makers.gather(own))))

    def compared(self, split: str, count: int) -> Compared:
        """At most ``count`` samples of ``split``, and as many others to compare with them."""
        sampler, random = getattr(self.data, split), stream(self.seed, split)
        count = min(count, sampler.size or count)
        held_out, _ = sampler.sample(count, random)
        seen, labels = self.data.train.sample(count, random)
        fake = self._samples(labels, random, self.processes)
        return Compared(self._standard(held_out), self._standard(seen), fake)

    def score(self, sets: Compared, *, with_controls: bool) -> Evaluation:
        return score_samples(self.data, sets, self.seed, with_controls, self.processes)


def _backward(loss: Tensor, updater: Updater) -> None:
    with phase("backward"):
        # Naming the inputs spares the other network's weight gradients.
        torch.autograd.backward(loss, inputs=updater.parameters)


def critic_landscape(job: GanJob, count: int, *, seed: int, split: str = "train") -> Landscape:
    """On ``count`` real samples, and as many from the generator that the critic is trained against."""
    pair, algorithm = job.pair, job.algorithm
    generator = Rebindable(pair.generator)
    with seeded(job.device, seed, "landscape samples"), torch.no_grad():
        real, labels, latents = job.draw(getattr(job.data, split), count, stream(seed, "landscape"))
        # In train mode, as the critic meets it, but on copies of the buffers that this moves.
        fake = generator.run({}, generator.copy_buffers(), lambda: pair.generate(latents, labels))

    def loss(critic: nn.Module, batch: tuple[Tensor, Tensor, Tensor]) -> Tensor:
        real, fake, labels = batch  # The critic is the pair's own, with other weights bound.
        random = stream(seed, "landscape penalty")
        noise = job.draw_noise(real, random) if algorithm.penalty_weight else None
        draws = job.draw_augmentation(len(real), random)
        terms = job.critic_terms(_Batch(real, labels, latents, noise, draws), fake)
        # A lazy penalty has this weight on average.
        return terms["critic_loss"] + algorithm.penalty_weight * terms.get("penalty", 0)

    return Landscape(pair.critic, repeating(loss, job.device, seed), (real, fake, labels))
