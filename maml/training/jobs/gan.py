"""Training a GAN as a job for the loop, with its scores and its critic's landscape."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Annotated, Any

import torch
from torch import Tensor, nn

from maml.data.sampling.samples import Sampler, SampleSet
from maml.functional.buffers import SavedBuffers
from maml.functional.profiling import phase
from maml.functional.trees import upload
from maml.functional.weights import Rebindable, copy_module
from maml.gan.pair import LOSSES, Pair, critic_loss, generator_loss, in_eval_mode
from maml.gan.penalty import KINDS, draw_points, penalty_at
from maml.gan.quality import controls, distances, mode_coverage
from maml.policy.policy import Policy
from maml.randomness import seeded, stream
from maml.training.distributed.processes import ALONE, Processes, Share
from maml.training.job import Evaluation
from maml.training.landscape import Landscape, repeating
from maml.training.precision import computing_in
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
    averaged: Pair = field(init=False)
    _checks: Checks = field(init=False, default_factory=Checks)

    unit = "samples"
    divergence_advice = "Lower optimizer.lr, or raise algorithm.penalty_weight."

    def __post_init__(self) -> None:
        self.processes.copy_first(self.pair.generator)
        self.processes.copy_first(self.pair.critic)
        frozen = copy_module(self.pair.generator).eval().requires_grad_(False)
        self.averaged = replace(self.pair, generator=frozen)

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
        random, count = stream(self.seed, "train", step), self.algorithm.critic_steps
        self._checks = Checks()
        history = [self._update_critic(step, (step - 1) * count + turn, random) for turn in range(count)]
        generator_metrics = self._update_generator(step, random)
        with phase("optimiser"):
            self._checks.settle()
        with phase("averaging"):
            self._average(step)
        with phase("logging"):
            names = dict.fromkeys(chain(*history))
            means = {name: torch.stack([m[name] for m in history if name in m]).mean() for name in names}
        return means | generator_metrics

    def validate(self) -> Evaluation:
        evaluation = self._evaluate("validation", self.data.validation, self.validation_samples)
        random = stream(self.seed, "gradient norms")
        real, labels, latents = self.draw(self.data.validation, _NORMS_IN_HISTOGRAM, random)
        with self._looking():
            _, norms = self.penalty(real, self.averaged.generate(latents, labels), labels, random)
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

    def penalty(
        self, real: Tensor, fake: Tensor, labels: Tensor, random: torch.Generator, rows: slice = slice(None)
    ) -> tuple[Tensor, Tensor]:
        """On ``rows`` of the batch ``real``. ``fake`` and ``labels`` hold those rows alone."""
        kind, args = self.algorithm.penalty, self.pair.conditions(labels)
        points = draw_points(kind, real, fake, random, rows)
        return penalty_at(self.pair.critic, points, kind=kind, args=args, patches="mean")

    @property
    def _share(self) -> Share:
        return self.processes.share(self.batch_size, least=_SMALLEST_SHARE)

    def _draw_batch(self, random: torch.Generator) -> tuple[Tensor, Tensor, Tensor]:
        """The whole real batch, which all processes draw alike, and this one's labels and latents."""
        real, labels, latents = self.draw(self.data.train, self.batch_size, random)
        return real, labels[self._share.rows], latents[self._share.rows]

    def _update_critic(self, step: int, turn: int, random: torch.Generator) -> dict[str, Tensor]:
        pair, algorithm, every = self.pair, self.algorithm, self.algorithm.penalty_every
        # A fake sample has its real partner's class, so that the points between them have one too.
        (real, labels, latents), rows = self._draw_batch(random), self._share.rows

        def weighted_penalty() -> tuple[Tensor, dict[str, Tensor]]:
            with phase("penalty"), self._computing():
                penalty, norms = self.penalty(real, fake, labels, random, rows)
            measured = {"penalty": penalty.detach(), "input_gradient_norm": norms.mean()}
            return algorithm.penalty_weight * every * penalty, measured

        buffers = self._save_buffers()
        with phase("critic"), self._computing():
            with torch.no_grad():
                fake = pair.generate(latents, labels)
            real_scores, fake_scores = pair.score(real[rows], labels), pair.score(fake, labels)
            loss = critic_loss(algorithm.loss, real_scores, fake_scores)
            distance = real_scores.detach().float().mean() - fake_scores.detach().float().mean()
        metrics = {"critic_loss": loss.detach(), "wasserstein": distance}
        due = algorithm.penalty_weight > 0 and turn % every == 0
        if due and every == 1:
            term, measured = weighted_penalty()
            loss, metrics = loss + term, metrics | measured
        metrics, norm = self._descend(self.critic_updater, step, loss, metrics, buffers)
        if due and every > 1:
            buffers = self._save_buffers()
            metrics |= self._descend(self.critic_updater, step, *weighted_penalty(), buffers)[0]
        # The progress line shows them in this order.
        adversarial = metrics.pop("critic_loss")
        return metrics | {"critic_loss": adversarial, "critic_gradient_norm": norm}

    def _update_generator(self, step: int, random: torch.Generator) -> dict[str, Tensor]:
        _, labels, latents = self._draw_batch(random)
        buffers = self._save_buffers()
        with phase("generator"), self._computing():
            scores = self.pair.score(self.pair.generate(latents, labels), labels)
            loss = generator_loss(self.algorithm.loss, scores)
        return self._descend(self.generator_updater, step, loss, {"generator_loss": loss.detach()}, buffers)[
            0
        ]

    def _save_buffers(self) -> SavedBuffers:
        """An update of either network runs both."""
        return SavedBuffers(self.pair.generator, self.pair.critic)

    def _descend(
        self, updater: Updater, step: int, loss: Tensor, metrics: dict[str, Tensor], buffers: SavedBuffers
    ) -> tuple[dict[str, Tensor], Tensor]:
        updater.clear()
        with phase("backward"):
            # Naming the inputs spares the other network's weight gradients.
            torch.autograd.backward(loss, inputs=updater.parameters)
        return updater.apply(step, metrics, buffers, self.processes, self._share.weight, self._checks)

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
        penalty, _ = job.penalty(real, fake, labels, stream(seed, "landscape penalty"))
        return adversarial + algorithm.penalty_weight * penalty

    return Landscape(pair.critic, repeating(loss, job.device, seed), (real, fake, labels))
