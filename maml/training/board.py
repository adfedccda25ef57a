"""What a run shows in TensorBoard."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.utils.tensorboard import SummaryWriter


class Board:
    def __init__(self, folder: Path) -> None:
        self._writer = SummaryWriter(str(folder), flush_secs=10)

    def scalars(self, section: str, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._writer.add_scalar(f"{section}/{name}", value, step)

    def histograms(self, section: str, histograms: Mapping[str, Tensor], step: int) -> None:
        for name, values in histograms.items():
            finite = values[values.isfinite()]
            if len(finite):
                self._writer.add_histogram(f"{section}/{name}", finite, step, bins="sqrt")

    def pictures(self, section: str, pictures: Mapping[str, Tensor], step: int) -> None:
        for name, picture in pictures.items():
            self._writer.add_image(f"{section}/{name}", picture, step)

    def markdown(self, name: str, markdown: str, step: int) -> None:
        self._writer.add_text(name, markdown, step)

    def text(self, name: str, text: str, step: int) -> None:
        """Show ``text`` as it is: an indented block is never read as Markdown or HTML."""
        self.markdown(name, "\n".join(f"    {line}" for line in text.splitlines()), step)

    def hyperparameters(self, config: Mapping[str, Any], metrics: Mapping[str, float], step: int) -> None:
        """Fill the HParams tab and log ``metrics``. Call it last: it starts a second event file."""
        self._writer.flush()
        self._writer.add_hparams(dict(_flatten(config)), dict(metrics), run_name=".", global_step=step)

    def close(self) -> None:
        self._writer.close()


def _flatten(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, bool | float | str]]:
    for key, value in config.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, bool | int | float) else str(value)
