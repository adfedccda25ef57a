"""The result of a prediction, and its CSV file."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

from maml.app.output_file import write_csv


@dataclass(frozen=True)
class Predictions:
    """A label for each query.

    Attributes:
        classes: The support set's labels, sorted.
        probabilities: (queries, classes), on the CPU. Each row sums to 1.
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
        """Write `path,label,probability` in UTF-8. The path of a tensor's row is its index.

        Text that a spreadsheet would take for a formula gets an apostrophe before it.
        """
        paths = range(len(self.probabilities)) if self.paths is None else self.paths
        rows = zip(paths, self.labels, self.probabilities.amax(dim=1).tolist(), strict=True)
        cells = ((str(name), str(label), f"{share:.6f}") for name, label, share in rows)
        write_csv(Path(path).expanduser(), ("path", "label", "probability"), cells)
