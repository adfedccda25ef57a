"""The config of a GAN run."""

import inspect
import logging
import math
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Annotated, Any

import torch
from torch import nn

from maml import models
from maml.app.config.arguments import as_path
from maml.app.config.schema.optimizer import OPTIMIZERS, AdamConfig, OptimizerConfig
from maml.app.config.schema.run import RunConfig, TrainerConfig, Variants, load_with
from maml.app.config.starting_weights import load_starting_weights
from maml.app.config.targets import check_target, instantiate, instantiate_network
from maml.data.io.images import check_channels
from maml.data.io.tables import DECIMALS
from maml.data.own.image_folder import load_image_folder
from maml.data.own.number_tables import load_table_rows
from maml.data.sampling.episodes import Units
from maml.data.sampling.samples import SampleSet, from_dataset
from maml.data.sets.cifar10 import load_cifar10
from maml.data.sets.fashion_mnist import load_fashion_mnist
from maml.data.sets.omniglot import load_omniglot_images
from maml.data.sets.toy import DISTRIBUTIONS, load_toy
from maml.errors import UserError
from maml.gan.pair import Pair
from maml.randomness import seeded, stream
from maml.training.distributed.processes import ALONE, Processes
from maml.training.jobs.gan import GanAlgorithm, GanJob
from maml.validation import Range, Size, check_number

_LOADERS: dict[str, Callable[..., SampleSet]] = {
    "gan_toy": load_toy,
    "gan_omniglot": load_omniglot_images,
    "gan_fashion_mnist": load_fashion_mnist,
    "gan_cifar10": load_cifar10,
    "gan_folder": load_image_folder,
    "gan_table": load_table_rows,
}
_PAIRS = {
    "gan_mlp": (models.MLPGenerator, models.MLPCritic),
    "gan_dcgan": (models.DCGANGenerator, models.DCGANCritic),
    "gan_resnet": (models.ResNetGenerator, models.ResNetCritic),
}
# The most training samples that a data set's mean and deviation are taken from.
_MEASURED = 10_000
_LARGE = 10

log = logging.getLogger(__name__)


@dataclass
class SamplesConfig:
    name: str
    root: str | None

    def load(self) -> SampleSet:
        return load_with(_LOADERS[self.name], self)

    def units(self, data: SampleSet, *, in_own_units: bool) -> Units | None:
        """How to standardise it, if at all. Networks that are `in_own_units` may not expect that."""
        return None


def _training_samples(data: SampleSet, most: int) -> torch.Tensor:
    return data.train.sample(min(data.train.size or most, most), stream(0, "units"))[0]


@dataclass
class ToyConfig(SamplesConfig):
    distribution: Annotated[str, DISTRIBUTIONS]


@dataclass
class NamedImagesConfig(SamplesConfig):
    size: Annotated[int, Size(8, 1_024)]


@dataclass
class ImageFolderConfig(NamedImagesConfig):
    channels: Annotated[int, check_channels]


@dataclass
class SampleDatasetConfig(SamplesConfig):
    dataset: Annotated[Any, check_target]
    classes: Annotated[int, Size(0, 100_000)] | None
    value_range: list[float]
    size: Annotated[int, Size(1, 4_096)] | None
    images: bool | None = None
    standardise: bool | None = None

    def __post_init__(self) -> None:
        if len(self.value_range) != 2 or not 0 < self.value_range[1] - self.value_range[0] < math.inf:
            raise UserError(f"data.value_range must be [lowest, highest], not {self.value_range}.")

    def load(self) -> SampleSet:
        return load_with(from_dataset, self, dataset=instantiate("data.dataset", self.dataset))

    def units(self, data: SampleSet, *, in_own_units: bool) -> Units | None:
        if len(data.shape) == 3 and self.standardise:
            raise UserError(
                "data.standardise is for data that is not images. For those, set data.value_range."
            )
        if len(data.shape) == 3 or self.standardise is False:
            return None
        samples = _training_samples(data, _MEASURED)
        if self.standardise or not in_own_units:
            return Units.of(samples)
        if (largest := samples.abs().max()) > _LARGE:
            log.warning(
                "The data reaches %.4g, which few networks can learn as it is. Add data.standardise=true, or "
                "data.standardise=false if yours are built for these values.",
                largest,
            )
        return None


@dataclass
class TableRowsConfig(SamplesConfig):
    # A name, or a list of them.
    ignore_columns: Any
    decimal: Annotated[str, DECIMALS]

    def units(self, data: SampleSet, *, in_own_units: bool) -> Units:
        return Units.of(_training_samples(data, sys.maxsize))


@dataclass
class PairConfig(ABC):
    name: str
    conditional: bool
    state_dict: str | None = field(default=None, kw_only=True)

    def build(self, shape: tuple[int, ...], classes: tuple[str, ...], device: torch.device) -> Pair:
        if self.conditional and len(classes) < 2:
            raise UserError(
                "model.conditional=true, but the data has no classes. Set it to false, put the images in "
                "one folder per class, or for your own Dataset set data.classes."
            )
        pair = self._build(shape, classes if self.conditional else ())
        pair.networks().to(device)
        pair.size_lazy_layers(device)
        return pair

    @abstractmethod
    def _build(self, shape: tuple[int, ...], classes: tuple[str, ...]) -> Pair: ...


@dataclass
class BuiltInPairConfig(PairConfig):
    latent: Annotated[int, Size(1, 65_536)]
    width: Annotated[int, Size(1, 8_192)]
    layer_norm: bool

    def _build(self, shape: tuple[int, ...], classes: tuple[str, ...]) -> Pair:
        make_generator, make_critic = _PAIRS[self.name]
        generator: Any = make_generator(shape, latent=self.latent, width=self.width, classes=len(classes))
        critic: Any = make_critic(shape, width=self.width, classes=len(classes), layer_norm=self.layer_norm)
        for network in (generator, critic):
            network.to(memory_format=torch.channels_last)  # Or every kernel reorders its operands.
        return Pair(generator, critic, (self.latent,), shape, classes)


@dataclass
class CustomPairConfig(PairConfig):
    # A size or a shape.
    latent: Any
    generator: Annotated[Any, check_target]
    critic: Annotated[Any, check_target]

    def __post_init__(self) -> None:
        if not self._latent() or not all(type(size) is int and size > 0 for size in self._latent()):
            raise UserError(f"model.latent must be a size, or a shape such as [100,1,1], not {self.latent}.")
        check_number("The size of model.latent", math.prod(self._latent()), Range(1, 10**7), whole=True)

    def _latent(self) -> tuple[int, ...]:
        return tuple(self.latent) if isinstance(self.latent, list) else (self.latent,)

    def _build(self, shape: tuple[int, ...], classes: tuple[str, ...]) -> Pair:
        generator = _network("model.generator", self.generator, self.conditional)
        critic = _network("model.critic", self.critic, self.conditional)
        return Pair(generator, critic, self._latent(), shape, classes)


def _network(key: str, spec: dict[str, Any], conditional: bool) -> nn.Module:
    network = instantiate_network(key, spec)
    if _accepts(network, 1 if conditional else 2) and not _accepts(network, 2 if conditional else 1):
        raise UserError(
            f"model.conditional=true, but {key} takes no labels. Give its forward a second argument."
            if conditional
            else f"{key} needs a second argument. If that is the labels, set model.conditional=true."
        )
    return network


def _accepts(network: nn.Module, arguments: int) -> bool:
    try:
        inspect.signature(network.forward).bind(*range(arguments))
    except (TypeError, ValueError):  # TorchScript has no signature.
        return False
    return True


@dataclass
class GanTrainerConfig(TrainerConfig):
    batch_size: Annotated[int, Size(2, 65_536)]
    validation_samples: Annotated[int, Size(2, 1_000_000)]
    test_samples: Annotated[int, Size(2, 1_000_000)]


@dataclass
class GanConfig(RunConfig):
    data: SamplesConfig
    model: PairConfig
    algorithm: GanAlgorithm
    trainer: GanTrainerConfig

    def follow(self, checkpoint: dict[str, Any]) -> None:
        self.model.state_dict = None
        # Format 1 began with every input of two axes as an image.
        if isinstance(self.data, SampleDatasetConfig) and len(checkpoint["data"]["shape"]) == 3:
            self.data.images = True

    def build(self, device: torch.device, processes: Processes = ALONE, data: Any = None) -> GanJob:
        data = data or self.load_data()
        if self.algorithm.augment and len(data.shape) != 3:
            raise UserError(f"algorithm.augment is for images, and {data.label} has shape {data.shape}.")
        built_in = isinstance(self.model, BuiltInPairConfig)
        with seeded(device, self.seed, "model"):
            pair = self.model.build(data.shape, data.classes, device)
        steps, earlier = self.trainer.steps, self._start(pair, data)
        in_own_units = not built_in if earlier is None else "units" not in earlier
        return GanJob(
            pair=pair,
            generator_updater=self.optimizer.build(pair.generator.parameters(), steps),
            critic_updater=self._critic_optimizer().build(pair.critic.parameters(), steps),
            data=data,
            algorithm=self.algorithm,
            policy=self.policy.build(deterministic=self.deterministic),
            device=device,
            seed=self.seed,
            batch_size=self.trainer.batch_size,
            validation_samples=self.trainer.validation_samples,
            test_samples=self.trainer.test_samples,
            precision=self.precision,
            processes=processes,
            compiler=self.trainer.compiler(built_in=built_in),
            units=self.data.units(data, in_own_units=in_own_units),
        )

    def _start(self, pair: Pair, data: SampleSet) -> dict[str, Any] | None:
        """Load the starting weights, if any. Gives the `data` of the run that they are from."""
        if self.model.state_dict is None:
            return None
        earlier = load_starting_weights(pair.networks(), as_path(self.model.state_dict), outputs=0)
        columns = (earlier or {}).get("columns", [])
        if columns != list(data.columns) and sorted(columns) == sorted(data.columns):
            raise UserError(f"model.state_dict has these columns in another order. Use its own: {columns}.")
        return earlier

    def _critic_optimizer(self) -> OptimizerConfig:
        """A lazy penalty adds updates, so Adam's rate and memory are scaled to match (Karras et al. 2020)."""
        adam, every = self.optimizer, self.algorithm.penalty_every
        if every == 1 or not self.algorithm.penalty_weight or not isinstance(adam, AdamConfig):
            return adam
        share = every / (every + 1)
        rates = {"lr": adam.lr * share, "final_lr": adam.final_lr * share}
        return replace(adam, **rates, beta1=adam.beta1**share, beta2=adam.beta2**share)  # type: ignore[arg-type]


GAN_VARIANTS: Variants = {
    "data": {
        "gan_toy": ToyConfig,
        **dict.fromkeys(("gan_omniglot", "gan_fashion_mnist", "gan_cifar10"), NamedImagesConfig),
        "gan_folder": ImageFolderConfig,
        "gan_table": TableRowsConfig,
        "gan_dataset": SampleDatasetConfig,
    },
    "model": {**dict.fromkeys(_PAIRS, BuiltInPairConfig), "gan_custom": CustomPairConfig},
    "algorithm": dict.fromkeys(("wgan_gp", "wgan_lp", "r1", "r2", "dragan", "r3gan"), GanAlgorithm),
    "optimizer": OPTIMIZERS,
}
