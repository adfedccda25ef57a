"""Training a GAN as a job for the loop, with its scores and its critic's landscape."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Annotated, Any, NamedTuple

import torch
from torch import Tensor, nn

from maml.data.sampling.samples import Sampler, SampleSet
from maml.functional.buffers import SavedBuffers
from maml.functional.profiling import phase
from maml.functional.trees import upload
from maml.functional.weights import Rebindable, copy_module
from maml.gan.pair import LOSSES, Pair, critic_loss, generator_loss, in_eval_mode
from maml.gan.penalty import KINDS, draw_noise, mix_points, penalty_at
from maml.gan.quality import controls, distances, mode_coverage
from maml.policy.policy import Policy
from maml.randomness import seeded, stream
from maml.training.distributed.processes import ALONE, Processes, Share
from maml.training.job import Evaluation
from maml.training.landscape import Landscape, repeating
from maml.training.precision import computing_in
from maml.training.step_compiler import StepCompiler
from maml.training.updates import Checks, Updater
from maml.validation import Count, Fraction, NonNegative, Range

_PICTURED_IMAGES = 64
_PICTURED_POINTS = 1024
_NORMS_IN_HISTOGRAM = 256
# Batch norm has no statistics for one sample.
_SMALLEST_SHARE = 2


@dataclass
class GanAlgorithm:
    name: str
    loss: Annotated[str, LOSSES]
    penalty: Annotated[str, KINDS]
    penalty_weight: NonNegative
    #: Above 1, the penalty gets an update of its own after every so many of the critic's.
    penalty_every: Count
    critic_steps: Annotated[int, Range(1, 1_000)]
    #: How much of the averaged generator a step keeps. At 0 it is the generator itself.
    average: Fraction


class _Batch(NamedTuple):
    """All that is drawn for one update: the whole real batch, and this process's labels and latents."""

    real: Tensor
    labels: Tensor
    latents: Tensor
    #: For the penalty, or None if none is due.
    noise: list[Tensor] | None


Metrics = dict[str, Tensor]
Rate = float | Tensor


@dataclass(kw_only=True)
class GanJob:
    """Trains ``pair``, which is on ``device`` already. Scores and pictures are of the averaged generator."""

    pair: Pair
    generator_updater: Updater
    critic_updater: Updater
    data: SampleSet
    algorithm: GanAlgorithm
    policy: Policy
    device: torch.device
    seed: int
    batch_size: int
    validation_samples: int
    test_samples: int
    precision: str = "fp32"
    processes: Processes = ALONE
    compiler: StepCompiler = field(default_factory=StepCompiler)
    averaged: Pair = field(init=False)

    unit = "samples"
    divergence_advice = "Lower optimizer.lr, or raise algorithm.penalty_weight."

    def __post_init__(self) -> None:
        self.processes.copy_first(self.pair.generator)
        self.processes.copy_first(self.pair.critic)
        frozen = copy_module(self.pair.generator).eval().requires_grad_(False)
        self.averaged = replace(self.pair, generator=frozen)
        # Several processes meet between each update's passes and its optimiser, which a replay cannot.
        parts = {"_critic_passes": "the critic's update", "_penalty_passes": "the penalty's update"}
        parts |= {"_generator_passes": "the generator's update"}
        for method, name in ({"_learn": "the step"} if self.processes.count == 1 else parts).items():
            setattr(self, method, self.compiler(getattr(self, method), name, self.policy))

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
        return f"{self.algorithm.name} on {self.data.label}: {sizes} parameters{classes}"

    def prepare(self) -> str:
        return ""  # A GAN batches no tasks.

    def step(self, step: int) -> dict[str, Tensor]:
        random, algorithm = stream(self.seed, "train", step), self.algorithm
        turns = range((step - 1) * algorithm.critic_steps, step * algorithm.critic_steps)
        due = [algorithm.penalty_weight > 0 and turn % algorithm.penalty_every == 0 for turn in turns]
        batches = [self._draw_batch(random, penalised=flag) for flag in (*due, False)]
        updaters = self.critic_updater, self.generator_updater
        for updater in updaters:
            updater.clear()
        metrics, checks = self._learn(batches, *(updater.rate(step) for updater in updaters))
        with phase("optimiser"):
            checks.settle()
        with phase("averaging"):
            self._average(step)
        return metrics

    def validate(self) -> Evaluation:
        evaluation = self._evaluate("validation", self.data.validation, self.validation_samples)
        random = stream(self.seed, "gradient norms")
        real, labels, latents = self.draw(self.data.validation, _NORMS_IN_HISTOGRAM, random)
        with self._looking():
            fake = self.averaged.generate(latents, labels)
            _, norms = self.penalty(real, fake, labels, self.draw_noise(real, random))
        return replace(evaluation, histograms={"input_gradient_norms": norms.float().cpu()})

    def test(self) -> Evaluation:
        return self._evaluate("test", self.data.test, self.test_samples)

    def pictures(self) -> dict[str, Tensor]:
        # Importing matplotlib takes half a second, which the first step should not wait for.
        from maml.training.jobs.pictures import draw_contours, draw_grid, is_images

        random, pair = stream(self.seed, "pictures"), self.averaged
        if is_images(pair.shape):
            columns = len(pair.classes) if 2 <= len(pair.classes) <= 16 else 8
            labels = pair.each_class_in_turn(_PICTURED_IMAGES // 8 * columns)
            return {"samples": draw_grid(self._samples(labels, random), columns)}
        if pair.shape != (2,):
            return {}
        real, labels = self.data.validation.sample(_PICTURED_POINTS, random)

        def critic(points: Tensor) -> Tensor:
            # A conditional critic is shown for the class of the nearest real point.
            nearest = labels[torch.cdist(points, real).argmin(dim=1)] if pair.classes else labels
            with self._looking():
                scores = pair.score(points.to(self.device), nearest.to(self.device))
            return scores.float().reshape(len(points), -1).mean(dim=1).cpu()

        return {"samples": draw_contours(real, self._samples(labels, random), critic, self.data.label)}

    def landscapes(self) -> list[Landscape]:
        return [critic_landscape(self, self.batch_size, seed=self.seed)]

    def state_dict(self) -> dict[str, Any]:
        return {
            "model": self._stored_networks().state_dict(),
            "unaveraged_generator": self.pair.generator.state_dict(),
            "generator_optimizer": self.generator_updater.optimizer.state_dict(),
            "critic_optimizer": self.critic_updater.optimizer.state_dict(),
            # So that sampling needs no data.
            "data": {
                "shape": list(self.data.shape),
                "classes": list(self.data.classes),
                "size": self.data.train.size,
            },
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._stored_networks().load_state_dict(state["model"])
        self.pair.generator.load_state_dict(state["unaveraged_generator"])
        self.generator_updater.load_state_dict(state["generator_optimizer"])
        self.critic_updater.load_state_dict(state["critic_optimizer"])

    def _stored_networks(self) -> nn.Module:
        return nn.ModuleDict({"generator": self.averaged.generator, "critic": self.pair.critic})

    def draw(self, sampler: Sampler, count: int, random: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """Real samples, their labels, and a latent for each."""
        with phase("sampling"):
            real, labels = sampler.sample(count, random)
            latents = self.pair.draw_latents(count, random)
            return upload((real, labels, latents), self.device)  # type: ignore[no-any-return]

    @contextmanager
    def _computing(self) -> Iterator[None]:
        with computing_in(self.precision, self.device), self.policy:
            yield

    @contextmanager
    def _looking(self) -> Iterator[None]:
        """In eval mode, so that validating moves no buffer of the critic's."""
        with in_eval_mode(self.pair.critic), self._computing(), torch.no_grad():
            yield

    def draw_noise(self, real: Tensor, random: torch.Generator) -> list[Tensor]:
        return draw_noise(self.algorithm.penalty, real, real.dtype, random)

    def penalty(
        self, real: Tensor, fake: Tensor, labels: Tensor, noise: list[Tensor], rows: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """On ``rows`` of the batch ``real``. ``fake`` and ``labels`` hold those rows alone."""
        kind, args = self.algorithm.penalty, self.pair.conditions(labels)
        points = mix_points(kind, real, fake, noise, rows)
        return penalty_at(self.pair.critic, points, kind=kind, args=args, patches="mean")

    @property
    def _share(self) -> Share:
        return self.processes.share(self.batch_size, least=_SMALLEST_SHARE)

    def _draw_batch(self, random: torch.Generator, *, penalised: bool) -> _Batch:
        """All processes draw alike. A fake sample has its real partner's class, as the points between do."""
        (real, labels, latents), rows = self.draw(self.data.train, self.batch_size, random), self._share.rows
        with phase("sampling"):
            return _Batch(
                real, labels[rows], latents[rows], self.draw_noise(real, random) if penalised else None
            )

    def _learn(
        self, batches: list[_Batch], critic_rate: Rate, generator_rate: Rate
    ) -> tuple[Metrics, Checks]:
        """All of a step that can be compiled: whatever varies comes in as a tensor, and no value is read."""
        checks = Checks()
        history = [self._update_critic(batch, critic_rate, checks) for batch in batches[:-1]]
        buffers = self._start(self.generator_updater)
        metrics = self._generator_passes(batches[-1])
        metrics, _ = self._descend(self.generator_updater, generator_rate, metrics, buffers, checks)
        with phase("logging"):
            names = dict.fromkeys(chain(*history))
            means = {name: torch.stack([m[name] for m in history if name in m]).mean() for name in names}
        return means | metrics, checks

    def _update_critic(self, batch: _Batch, rate: Rate, checks: Checks) -> Metrics:
        updater, lazy = self.critic_updater, self.algorithm.penalty_every > 1
        buffers = self._start(updater)
        metrics, fake = self._critic_passes(batch._replace(noise=None) if lazy else batch)
        metrics, norm = self._descend(updater, rate, metrics, buffers, checks)
        if lazy and batch.noise is not None:
            buffers = self._start(updater)
            metrics |= self._descend(updater, rate, self._penalty_passes(batch, fake), buffers, checks)[0]
        # The progress line shows them in this order.
        adversarial = metrics.pop("critic_loss")
        return metrics | {"critic_loss": adversarial, "critic_gradient_norm": norm}

    def _critic_passes(self, batch: _Batch) -> tuple[Metrics, Tensor]:
        pair, (real, labels, latents, noise) = self.pair, batch
        with phase("critic"), self._computing():
            with torch.no_grad():
                fake = pair.generate(latents, labels)
            real_scores, fake_scores = pair.score(real[self._share.rows], labels), pair.score(fake, labels)
            loss = critic_loss(self.algorithm.loss, real_scores, fake_scores)
            distance = real_scores.detach().float().mean() - fake_scores.detach().float().mean()
        metrics = {"critic_loss": loss.detach(), "wasserstein": distance}
        if noise is not None:
            term, measured = self._weighted_penalty(batch, fake)
            loss, metrics = loss + term, metrics | measured
        _backward(loss, self.critic_updater)
        return metrics, fake

    def _penalty_passes(self, batch: _Batch, fake: Tensor) -> Metrics:
        term, measured = self._weighted_penalty(batch, fake)
        _backward(term, self.critic_updater)
        return measured

    def _weighted_penalty(self, batch: _Batch, fake: Tensor) -> tuple[Tensor, Metrics]:
        with phase("penalty"), self._computing():
            penalty, norms = self.penalty(batch.real, fake, batch.labels, batch.noise or [], self._share.rows)
        measured = {"penalty": penalty.detach(), "input_gradient_norm": norms.mean()}
        return self.algorithm.penalty_weight * self.algorithm.penalty_every * penalty, measured

    def _generator_passes(self, batch: _Batch) -> Metrics:
        with phase("generator"), self._computing():
            scores = self.pair.score(self.pair.generate(batch.latents, batch.labels), batch.labels)
            loss = generator_loss(self.algorithm.loss, scores)
        _backward(loss, self.generator_updater)
        return {"generator_loss": loss.detach()}

    def _start(self, updater: Updater) -> SavedBuffers:
        """An update of either network runs both."""
        updater.clear()
        return SavedBuffers(self.pair.generator, self.pair.critic)

    def _descend(
        self, updater: Updater, rate: Rate, metrics: Metrics, buffers: SavedBuffers, checks: Checks
    ) -> tuple[Metrics, Tensor]:
        return updater.apply(rate, metrics, buffers, self.processes, self._share.weight, checks)

    def _average(self, step: int) -> None:
        # A shorter memory at first, or the initial weights would linger.
        kept = min(self.algorithm.average, step / (step + 9))
        current, means = self.pair.generator.state_dict(), self.averaged.generator.state_dict()
        # Loading is what tells a module its extra state, and it moves a tied weight only once.
        for name, mean in means.items():
            if isinstance(mean, Tensor) and mean.is_floating_point():
                current[name] = mean.lerp(current[name], 1 - kept)
        self.averaged.generator.load_state_dict(current)

    def _samples(self, labels: Tensor, random: torch.Generator) -> Tensor:
        with self._computing():
            return torch.cat(list(self.averaged.stream_samples(labels, random, self.device)))

    def _evaluate(self, split: str, sampler: Sampler, count: int) -> Evaluation:
        random = stream(self.seed, split)
        count = min(count, sampler.size or count)
        held_out, _ = sampler.sample(count, random)
        seen, labels = self.data.train.sample(count, random)
        with self._computing():
            own = list(self.averaged.stream_samples(labels, random, self.device, self.processes.own))
        fake = torch.cat(list(chain(*self.processes.gather(own))))
        return score_samples(
            self.data,
            held_out,
            seen,
            fake,
            self.seed,
            with_controls=split == "test",
            processes=self.processes,
        )


def _backward(loss: Tensor, updater: Updater) -> None:
    with phase("backward"):
        # Naming the inputs spares the other network's weight gradients.
        torch.autograd.backward(loss, inputs=updater.parameters)


_FEWEST_TO_JUDGE = 8
_TIMES_REAL = 100
_NOT_FINITE = "some samples are not finite. Check the generator in eval mode, or lower optimizer.lr."


def score_samples(
    data: SampleSet,
    held_out: Tensor,
    seen: Tensor,
    fake: Tensor,
    seed: int,
    *,
    with_controls: bool,
    processes: Processes = ALONE,
) -> Evaluation:
    """``seen`` is as much training data as there is ``fake``: what a perfect generator would give."""
    spoilt = controls(seen, stream(seed, "controls")) if with_controls and len(data.shape) == 3 else {}
    sets = [fake, seen, *spoilt.values()]
    # Every set is measured on equal patches and directions, so that scores compare.
    own = [
        distances(held_out, sets[index], stream(seed, "projections")) for index in processes.own(len(sets))
    ]
    metrics, *others = chain(*processes.gather(own))
    metrics |= {f"swd_{name}": other["swd"] for name, other in zip(["floor", *spoilt], others, strict=True)}
    summary = f"sliced Wasserstein distance {metrics['swd']:.4f} (real data {metrics['swd_floor']:.4f}"
    summary += "".join(f", {name} {metrics[f'swd_{name}']:.4f}" for name in spoilt)
    if len(held_out) < _FEWEST_TO_JUDGE:
        summary += f"; unreliable with only {len(held_out)} held out"
    summary += ")"
    headline: tuple[str, ...] = ("swd", "swd_floor")
    if data.centres is not None:
        metrics |= mode_coverage(fake, data.centres)
        headline += ("modes_covered", "near_a_mode")
        summary += (
            f", {metrics['modes_covered']:.0f} of {metrics['modes']:.0f} modes, "
            f"{100 * metrics['near_a_mode']:.1f} % of samples near one"
        )
    conditions: dict[str, str | int] = {"data": data.label, "samples": len(fake)}
    warning = ""
    if not fake.isfinite().all():
        warning = _NOT_FINITE
    elif (largest := fake.abs().max()) > _TIMES_REAL * seen.abs().max():
        warning = f"the samples have diverged: they reach {largest:.3g}. Lower optimizer.lr."
    return Evaluation(metrics, -metrics["swd"], summary, conditions, headline, warning=warning)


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
        scores = (pair.score(samples, labels) for samples in (real, fake))
        adversarial = critic_loss(algorithm.loss, *scores)
        if not algorithm.penalty_weight:
            return adversarial
        # A lazy penalty has this weight on average.
        penalty, _ = job.penalty(real, fake, labels, job.draw_noise(real, stream(seed, "landscape penalty")))
        return adversarial + algorithm.penalty_weight * penalty

    return Landscape(pair.critic, repeating(loss, job.device, seed), (real, fake, labels))
