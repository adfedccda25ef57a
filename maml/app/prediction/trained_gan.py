"""A GAN run, ready to draw samples without its training data."""

from collections.abc import Generator
from typing import Any

import torch
from torch import Tensor, nn

from maml.app.config.schema.gan import GanConfig
from maml.app.runs.stored import StoredRun
from maml.data.sampling.episodes import Units
from maml.errors import UserError
from maml.randomness import seeded, stream
from maml.training.precision import rounding_as
from maml.validation import check_choice, check_count


class TrainedGan:
    """A GAN run that is ready to draw samples, as `maml.load_run` returns it.

    Attributes:
        generator: The generator with its averaged weights, in eval mode. It takes latents, and class numbers
            if there are classes. If the data was standardised, so is its output, and `sample` undoes that.
        critic: The critic, in eval mode.
        step: The training step that the weights are from.
        latent_shape: The shape of one latent. Latents are standard normal.
        shape: The shape of one sample.
        classes: The name of each class number. It is empty unless the run is conditional.
        columns: A table's headings. It is empty for other data.
    """

    def __init__(self, run: StoredRun, device: torch.device) -> None:
        config, data = run.config, run.state["data"]
        assert isinstance(config, GanConfig)
        with seeded(device, config.seed, "model"):
            pair = config.model.build(tuple(data["shape"]), tuple(data["classes"]), device)
        with run.naming_misfits():
            pair.networks().eval().load_state_dict(run.state["model"])
        self.generator: nn.Module = pair.generator
        self.critic: nn.Module = pair.critic
        self.step: int = run.state["step"]
        self.latent_shape, self.shape, self.classes = pair.latent, pair.shape, pair.classes
        self.columns: tuple[str, ...] = tuple(data.get("columns", ()))
        self._pair, self._units, self._device = pair, Units.read(data), device
        self._precision = config.precision

    def sample(
        self, count: int | None = None, *, latents: Any = None, labels: Any = None, seed: int = 0
    ) -> Tensor:
        """Draw samples from the generator.

        Args:
            count: How many samples to draw. By default there are as many as latents or labels.
            latents: A tensor of shape `(count, *latent_shape)`. By default they are drawn from `seed`.
            labels: A class for each sample or one for all, by name or by number. By default the samples take
                each class in turn.
            seed: Decides the latents, as it does for the command `maml sample`.

        Returns:
            A tensor on the CPU. Images run from -1 to 1, and anything else is in the data's own units. It is
            float64 for a table's rows, and otherwise float32.
        """
        if isinstance(count, Tensor) and count.ndim:
            raise UserError("The first argument is a count. Give latents by name: sample(latents=z).")
        if latents is not None:
            latents = torch.as_tensor(latents).detach().float()
            if latents.shape[1:] != self.latent_shape:
                raise UserError(
                    f"latents must have the shape (count, {', '.join(map(str, self.latent_shape))}), "
                    f"not {tuple(latents.shape)}."
                )
        numbers = class_numbers(
            self, labels, len(latents) if count is None and latents is not None else count
        )
        if latents is not None and len(latents) != len(numbers):
            raise UserError(f"count is {count}, and there are {len(latents)} latents.")
        return torch.cat(list(draw_chunks(self, numbers, seed, latents)))


def class_numbers(gan: TrainedGan, labels: Any, count: int | None) -> Tensor:
    """For each sample, from what `sample` takes."""
    labels = labels.tolist() if hasattr(labels, "tolist") else labels
    is_one = labels is None or isinstance(labels, str | int | float)
    if count is None and is_one:
        raise UserError("Give a count, latents, or a label for each sample.")
    count = len(labels) if count is None else count
    check_count("count", count)
    if labels is None:
        return gan._pair.each_class_in_turn(count)
    if not gan.classes:
        raise UserError("A label needs a run that was trained with model.conditional=true.")
    if not is_one and len(labels) != count:
        raise UserError(f"There are {len(labels)} labels for {count} samples.")
    numbers = [_number(gan.classes, label) for label in ([labels] if is_one else labels)]
    return torch.tensor(numbers, device="cpu").expand(count)


def _number(classes: tuple[str, ...], label: Any) -> int:
    if isinstance(label, str):
        check_choice("label", label, classes)
        return classes.index(label)
    if label not in range(len(classes)):
        raise UserError(
            f"A label must be a class's name, or a number from 0 to {len(classes) - 1}, not {label!r}."
        )
    return int(label)


def draw_chunks(
    gan: TrainedGan, numbers: Tensor, seed: int, latents: Tensor | None = None
) -> Generator[Tensor, None, None]:
    """A few samples at a time, so that any number fits in memory."""
    device, units = gan._device, gan._units
    with seeded(device, seed, "sample"), rounding_as(gan._precision, device):
        for chunk in gan._pair.stream_samples(numbers, stream(seed, "sample"), device, given=latents):
            restored = units.restore(chunk) if units else chunk
            yield restored if gan.columns else restored.float()
