"""``maml.load_run``: a meta-learning run, ready for new tasks without its training data."""

import os
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from maml.app.config.device import choose_device
from maml.app.config.model_fit import has_lazy_layers
from maml.app.config.schema.meta import MetaConfig
from maml.app.prediction.backtracking import BATCH_SIZE, ROUNDS, AdaptSettings, Backtracking
from maml.app.prediction.classifier import EXAMPLES, Classifier, Predictions, number_labels
from maml.app.prediction.exporting import check_export, export
from maml.app.prediction.files import Inputs, LazyInputs, read_queries, read_support
from maml.app.prediction.regression import Estimates, estimate
from maml.app.prediction.scores import Adapting
from maml.app.prediction.trained_gan import TrainedGan
from maml.app.runs.stored import StoredRun, open_run
from maml.data.io.images import ImageFormat
from maml.data.sampling.episodes import TableFormat
from maml.data.sampling.training_episodes import transformed
from maml.errors import UserError
from maml.randomness import seeded
from maml.training.jobs.learner_state import load_learner
from maml.training.precision import check_precision, computing_in, deterministic_algorithms, rounding_as
from maml.validation import check_fields

_Place = str | os.PathLike[str]
# A run seeds the random streams and sets flags, and all threads share those.
_ONE_AT_A_TIME = threading.RLock()


def load_run(
    run: _Place,
    *,
    checkpoint: str = "best",
    device: str | torch.device = "auto",
    trust: bool = False,
    overrides: Sequence[str] = (),
) -> "TrainedRun | TrainedGan":
    """Open a trained run, to predict with it or to draw samples. Its training data is not needed.

    Args:
        run: The run's folder, or one of its checkpoints.
        checkpoint: "best" for the weights that validated best, or "last" for the latest.
        device: "auto", "cpu", "cuda" or "cuda:N". "auto" takes CUDA where there is one.
        trust: Let the run import the classes that its config names, which runs their code.
        overrides: Changes to the run's config, such as `["algorithm.inner_lr=0.1"]`.

    Returns:
        A `TrainedRun` for a meta-learning run, or a `TrainedGan` for a GAN.

    Example:
        The Omniglot run that comes with a clone learns two new characters from one drawing of each.

        >>> import torch, maml
        >>> run = maml.load_run("pretrained/omniglot-5w1s")
        >>> drawings = torch.zeros(2, *run.input_shape)
        >>> drawings[:, :, 13:15, 4:24] = 1
        >>> drawings[1, :, 4:24, 13:15] = 1
        >>> moved = drawings.roll(2, dims=-1)
        >>> run.predict((drawings, ["minus", "plus"]), moved).labels
        ['minus', 'plus']
    """
    overrides = [overrides] if isinstance(overrides, str) else overrides
    stored = open_run(Path(run).expanduser(), overrides, checkpoint=checkpoint, trust=trust)
    kind = TrainedRun if isinstance(stored.config, MetaConfig) else TrainedGan
    return kind(stored, choose_device(str(device)))


class TrainedRun:
    """A meta-learning run that is ready for new tasks, as `maml.load_run` returns it.

    `predict` serves classifiers and runs on a table. For other regression, and for inputs that are dicts,
    use `learner.adapt(loss_fn, (inputs, targets))`.

    Attributes:
        learner: The `MetaLearner`, with the run's weights. `learner.model` is the plain model.
        step: The training step that the weights are from.
        input_shape: The shape of one input.
        image_format: An `ImageFormat`, whose `read(file_bytes)` makes an input as training did. It is None
            if the run was not trained on images.
    """

    def __init__(self, run: StoredRun, device: torch.device) -> None:
        if not isinstance(run.config, MetaConfig):
            raise UserError(f"{run.folder.path} is a GAN run, which labels nothing. See maml sample.")
        if "data" not in run.state:
            raise UserError(f"{run.folder.path} does not record the shape of its inputs. Train it again.")
        config, data = run.config, run.state["data"]
        check_precision(config.precision, device)
        self.step: int = run.state["step"]
        self.input_shape: tuple[int, ...] = tuple(data["input_shape"])
        self.image_format = ImageFormat(**data["image_format"]) if data["image_format"] else None
        with _ONE_AT_A_TIME, seeded(device, config.seed, "model"), run.naming_misfits():
            model = config.model.build(self.input_shape, data["outputs"])
            if has_lazy_layers(model):  # The weights give them their shapes.
                model.load_state_dict(run.state["model"], strict=False)
            self.learner = config.algorithm.build(model.to(device)).to(device)
            load_learner(self.learner, run.state)
        self._config, self._data, self._device = config, data, device
        self._policy = config.policy.build(deterministic=config.deterministic)

    def predict(
        self,
        support: _Place | tuple[Any, Any],
        query: Any,
        *,
        steps: int | None = None,
        batch_norm: str | None = None,
        rounds: int = ROUNDS,
        batch_size: int = BATCH_SIZE,
    ) -> Predictions | Estimates:
        """Adapt to the labelled examples and label the queries. The run's weights stay as they are.

        Inputs that you give as tensors must be on the run's scale, as those of `image_format.read` are. For a
        run on a table, `support` and `query` are the paths of CSV files. If the inner steps raise the support
        loss, their rate is halved until they do not, and a warning is logged.

        Args:
            support: A folder or zip with a folder of images for each label, or `(inputs, labels)`. There
                may be any number of labels from two up, and any number of examples of each.
            query: A folder or zip of images, one image file, or a tensor of inputs. Files are decoded once
                into a temporary file, so memory holds only one batch of them, and each query's scores.
            steps: The number of inner steps. By default there are as many as in the run's test.
            batch_norm: "support", "running", "frozen" or "transductive". The default is the run's own, but
                "support" for a transductive run, so that no query's label depends on the other queries.
            rounds: How often to adapt to each label, each time in another group of labels or on another
                output of the head. The time is proportional to it.
            batch_size: The most queries that the model sees at once.

        Returns:
            `Predictions`, or `Estimates` for a run on a table.
        """
        if not self._data["classification"] and "table_format" not in self._data:
            raise UserError(
                f"This run was trained for regression on {self._data['label']}, so it gives no labels. "
                "In Python, use maml.load_run(RUN).learner.adapt(loss_fn, (x, y))."
            )
        adapt = self._backtracking(AdaptSettings(steps, batch_norm, rounds, batch_size))
        with self._running():
            if "table_format" in self._data:
                loss = self._config.build_scoring(self._device).loss
                form = TableFormat(**self._data["table_format"])
                decimal = getattr(self._config.data, "decimal", "auto")
                return estimate(adapt, F.mse_loss if loss is None else loss, support, query, form, decimal)
            inputs, labels = self._read("support", support)
            queries, paths = self._read("query", query)
            if adapt.settings.batch_norm == "transductive" and min(len(queries), batch_size) == 1:
                raise UserError(
                    "batch_norm=transductive needs several queries at once. Use batch_norm=support."
                )
            classes, adapting = self._adapting(adapt, inputs, labels)
            logits = adapting.score(queries)
        if not logits.isfinite().all():
            raise UserError("Adapting to this support set diverged. Lower steps or algorithm.inner_lr.")
        return Predictions(classes, logits.softmax(dim=1).float(), paths)

    def export(
        self,
        support: _Place | tuple[Any, Any],
        output: _Place,
        *,
        steps: int | None = None,
        batch_norm: str | None = None,
        rounds: int = ROUNDS,
        batch_size: int = BATCH_SIZE,
    ) -> Path:
        """Write the classifier that `predict` would use, as ONNX or as a `torch.export` program.

        The file takes a batch of float32 images from 0 to 1, and gives a logit for each label. It is written
        only if it gives the adapted model's logits on some of the support images. Only a classifier of images
        can be exported, and the run's `data.transform` is not a part of the file.

        Args:
            support: The labelled examples, as for `predict`.
            output: A path that ends in .onnx, which needs the `onnx` extra, or in .pt2.
            steps, batch_norm, rounds, batch_size: As for `predict`, but "transductive" is refused.

        Returns:
            The path of a JSON file beside `output`, which lists the labels and says how to prepare an image.
        """
        if self.image_format is None or not self._data["classification"]:
            raise UserError(
                f"This run was trained on {self._data['label']}, and only a classifier of image files can be "
                "exported. In Python, run.learner.adapt(loss_fn, batch).to_module() gives a plain module."
            )
        check_export(path := Path(output).expanduser())
        adapt = self._backtracking(AdaptSettings(steps, batch_norm, rounds, batch_size))
        if adapt.settings.batch_norm == "transductive":
            raise UserError("An exported model labels each image by itself. Use batch_norm=support.")
        with self._running():
            inputs, labels = self._read("support", support)
            examples = inputs[:EXAMPLES]
            classes, adapting = self._adapting(adapt, inputs, labels)
            module = adapting.module()
        transform = getattr(self._config.data, "transform", None)
        return export(Classifier(module, classes, self.image_format, examples, transform), path)

    def _backtracking(self, settings: AdaptSettings) -> Backtracking:
        check_fields(settings)
        if settings.steps == 0 and self.learner.learnt.start is None:
            raise UserError("steps must be at least 1, not 0: this run adapts only by its steps.")
        steps = self.learner.recipe.test_inner_steps if settings.steps is None else settings.steps
        batch_norm = settings.batch_norm or self.default_batch_norm
        return Backtracking(self.learner, replace(settings, steps=steps, batch_norm=batch_norm))

    def _adapting(self, adapt: Backtracking, inputs: Inputs, labels: list[Any]) -> tuple[list[Any], Adapting]:
        (classes, targets), config = number_labels(labels), self._config
        ways = self._data["outputs"]
        return classes, Adapting(adapt, (inputs, targets), ways, config.data.scored_ways, config.seed)

    @property
    def default_batch_norm(self) -> str:
        """The batch norm mode that `predict` uses unless it is given one."""
        trained = self.learner.recipe.batch_norm
        return "support" if trained == "transductive" else trained

    @contextmanager
    def _running(self) -> Iterator[None]:
        config, device = self._config, self._device
        with (
            _ONE_AT_A_TIME,
            seeded(device, config.seed, "predict"),
            deterministic_algorithms(config.deterministic),
            rounding_as(config.precision, device),
            computing_in(config.precision, device),
            self._policy,
        ):
            yield

    def _read(self, role: str, given: Any) -> tuple[Inputs, Any]:
        """The inputs after the run's transform, with the support's labels or the queries' paths."""
        inputs: Inputs
        if isinstance(given, str | os.PathLike):
            if self.image_format is None:
                raise UserError(
                    f"This run was trained on {self._data['label']}, which does not say how a file "
                    "becomes an input. In Python, give tensors to "
                    "maml.load_run(RUN).predict((inputs, labels), queries)."
                )
            read = read_support if role == "support" else read_queries
            inputs, names = read(Path(given).expanduser(), self.image_format)
        elif role == "query":
            inputs, names = self._as_inputs(role, given), None
        elif isinstance(given, tuple | list) and len(given) == 2:
            inputs, names = self._as_inputs(role, given[0]), _as_labels(given[1])
            if len(names) != len(inputs):
                raise UserError(f"support has {len(inputs)} inputs and {len(names)} labels.")
        else:
            raise UserError("support must be a folder, or a pair (inputs, labels).")
        if (transform := self._config.data.input_transform()) is None:
            return inputs, names
        return LazyInputs(
            len(inputs), lambda rows: transformed(inputs[rows], transform, "data.transform")
        ), names

    def _as_inputs(self, role: str, value: Any) -> Tensor:
        if not self.input_shape:
            raise UserError(
                "This run takes dicts of inputs. Use its learner.adapt(loss_fn, (inputs, labels))."
            )
        try:
            inputs = torch.as_tensor(value).detach()
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"The {role} inputs must be one tensor or array: {error}") from error
        if inputs.shape == self.input_shape:
            inputs = inputs[None]
        if inputs.shape[1:] != self.input_shape or not inputs.numel():
            raise UserError(
                f"The {role} inputs have shape {tuple(inputs.shape)}, and the run takes one or more "
                f"examples of shape {self.input_shape}."
            )
        if not inputs.is_floating_point():
            if self.image_format is not None:
                raise UserError(
                    f"The {role} inputs are {inputs.dtype}, and the run takes floats from 0 to 1. "
                    "Its image_format.read(file_bytes) makes them."
                )
            return inputs
        if not all(bound.isfinite() for bound in inputs.aminmax()):
            raise UserError(f"The {role} inputs hold NaN or infinity.")
        return inputs.to(next(self.learner.model.parameters()).dtype)


def _as_labels(labels: Any) -> list[Any]:
    """Plain values: equal tensors would count as different classes."""
    if isinstance(labels, str) or not hasattr(labels, "__iter__"):
        raise UserError(f"The support labels must be a list or a tensor, not {labels!r}.")
    return [label.tolist() if hasattr(label, "tolist") else label for label in labels]
