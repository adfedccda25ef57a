"""What a run shows in TensorBoard.

Not through ``SummaryWriter``: its thread writes at a time of its own, so a full disk would go unnoticed.
"""

import os
import string
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter
from torch import Tensor
from torch.utils.tensorboard import summary

from maml.training.storage.checkpoint import flatten

_PREFIX, _SUFFIX, _TEST_SUFFIX = "events.out.tfevents.", ".maml", ".maml-test"
# HParams filters a column of text by its values as JSON spells them, and so hides a run that JSON escapes.
_PLAIN_IN_JSON = " " + string.punctuation.replace('"', "").replace("\\", "")
# A number in one run may be "8GB" in the next, and in a column with text HParams hides the numbers' runs.
_ALWAYS_TEXT = ("trainer.memory_budget",)


class Board:
    def __init__(self, folder: Path, *, purge_step: int | None = None, of_test: bool = False) -> None:
        """A new event file. TensorBoard forgets what earlier files hold from ``purge_step`` on.

        A test has a file of its own, which the next board removes: HParams keeps the first config it sees.
        """
        # TensorBoard reads files in the order of their names, and the clocks of a cluster differ.
        numbers = [file.name.removeprefix(_PREFIX).partition(".")[0] for file in folder.glob(f"{_PREFIX}*")]
        number = max([int(time.time()), *(int(text) + 1 for text in numbers if text.isdigit())])
        for earlier_test in folder.glob(f"{_PREFIX}*{_TEST_SUFFIX}"):
            earlier_test.unlink()
        self._file = (folder / f"{_PREFIX}{number}{_TEST_SUFFIX if of_test else _SUFFIX}").open("xb")
        self._records = RecordWriter(self._file)
        self._write(0, file_version="brain.Event:2")
        if purge_step is not None:
            self._write(purge_step, session_log=SessionLog(status=SessionLog.START))

    def scalars(self, section: str, values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            self._write(step, summary=summary.scalar(f"{section}/{name}", value))

    def histograms(self, section: str, histograms: Mapping[str, Tensor], step: int) -> None:
        for name, values in histograms.items():
            finite = values[values.isfinite()]
            if len(finite):
                self._write(step, summary=summary.histogram(f"{section}/{name}", finite, "sqrt"))

    def pictures(self, section: str, pictures: Mapping[str, Tensor], step: int) -> None:
        for name, picture in pictures.items():
            self._write(step, summary=summary.image(f"{section}/{name}", picture, dataformats="CHW"))

    def text(self, name: str, text: str, step: int) -> None:
        """Show ``text`` as it is: an indented block is never read as Markdown or HTML."""
        block = "\n".join(f"    {line}" for line in text.splitlines())
        self._write(step, summary=summary.text(name, block))

    def hyperparameters(self, config: Mapping[str, Any], step: int) -> None:
        """Give the run its row in the HParams tab."""
        # The part left out would force one run's columns on all. Without it TensorBoard takes the keys and
        # scalars of every run, and puts the keys that differ first.
        _, start, end = summary.hparams(dict(_settings(config)), {})
        self._write(step, summary=start)
        self._write(step, summary=end)

    def flush(self) -> None:
        self._file.flush()

    def sync(self) -> None:
        """Put everything on the disk."""
        self.flush()
        os.fsync(self._file.fileno())

    def close(self) -> None:
        with suppress(OSError):  # A flush has reported it.
            self._file.close()

    def _write(self, step: int, **content: Any) -> None:
        self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())


def _settings(config: Mapping[str, Any]) -> Iterator[tuple[str, float | str]]:
    for key, value in flatten(config).items():
        if isinstance(value, bool):  # Or it would show as 1.0000.
            yield key, str(value).lower()
        elif isinstance(value, int | float) and key not in _ALWAYS_TEXT:
            yield key, value
        elif value is not None:  # An empty cell suits a column of any type.
            yield key, quote(str(value), safe=_PLAIN_IN_JSON, errors="surrogateescape")
