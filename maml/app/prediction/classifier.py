"""What prediction gives: labels for some queries, or a module that labels any."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from maml.app.output import write_csv
from maml.data.io.images import ImageFormat
from maml.errors import UserError

# How many support images an exported file is tried on.
EXAMPLES = 5


@dataclass(frozen=True)
class Predictions:
    """A label for each query, as `TrainedRun.predict` returns it.

    Attributes:
        classes: The support set's labels, sorted.
        probabilities: A CPU tensor of shape (queries, classes), whose rows sum to 1. It is not calibrated.
        paths: Each query's path within its folder, or None if the queries were a tensor.
    """

    classes: list[Any]
    probabilities: Tensor
    paths: list[str] | None

    @property
    def labels(self) -> list[Any]:
        """The likeliest class of each query."""
        return [self.classes[index] for index in self.probabilities.argmax(dim=1).tolist()]

    def write_csv(self, path: str | os.PathLike[str]) -> None:
        """Write the columns path, label and probability, in UTF-8 without a byte-order mark.

        If the queries were a tensor, a row's path is its index. Text that starts with `=`, `+`, `-`, `@`, a
        tab or a line break gets an apostrophe before it, so that a spreadsheet does not run it as a formula.

        Args:
            path: The file to write.
        """
        paths = range(len(self.probabilities)) if self.paths is None else self.paths
        rows = zip(paths, self.labels, self.probabilities.amax(dim=1).tolist(), strict=True)
        cells = ((str(name), str(label), f"{share:.6f}") for name, label, share in rows)
        write_csv(Path(path).expanduser(), ("path", "label", "probability"), cells)


@dataclass(frozen=True)
class Classifier:
    """An ordinary module in eval mode, from a batch of inputs to a logit for each of `classes`."""

    module: nn.Module
    classes: list[Any]
    image_format: ImageFormat
    #: Some inputs that it takes.
    examples: Tensor
    #: The config of what each input must go through first, if anything.
    transform: Any = None


def number_labels(labels: list[Any]) -> tuple[list[Any], Tensor]:
    """The sorted classes, and each label's place among them."""
    try:
        classes = sorted(set(labels))
    except TypeError:
        raise UserError("The support labels must be one number each, or one text each.") from None
    if len(classes) < 2:
        raise UserError(f"support has only the label {classes[0]!r}, and a choice needs two.")
    places = {label: place for place, label in enumerate(classes)}
    return classes, torch.tensor([places[label] for label in labels])
