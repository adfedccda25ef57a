"""A progress bar on a terminal; plain lines anywhere else."""

import sys
import time
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm

from maml.errors import PolicyWarning

_SECONDS_BETWEEN_LINES = 10.0
_HEADLINE_METRICS = 2


def say(line: str) -> None:
    """Print a line that stays, above any bar."""
    tqdm.write(line, file=sys.stdout)
    sys.stdout.flush()


class _Bar:
    def __init__(self, total: int, done: int, counts: str, *, leave: bool) -> None:
        self._total, self._done = total, done
        self._started = self._next_line = time.monotonic()
        self._bar = tqdm(
            total=total,
            initial=done,
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            dynamic_ncols=True,
            smoothing=0,  # The mean over the whole run, so that the time left includes validation.
            leave=leave,
            bar_format="{percentage:3.0f}%|{bar}| " + counts + "{remaining} left{postfix}",
        )

    def close(self) -> None:
        self._bar.close()

    def _show(self, status: str, position: str, *, refresh: bool = False, last: bool = False) -> None:
        """Beside the bar. Without one, a line with the ``position`` comes now and then, and ``last``."""
        if not self._bar.disable:
            self._bar.set_postfix_str(status, refresh=refresh)
        elif (now := time.monotonic()) >= self._next_line or last:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            say(f"{position}, {status}")


class Progress(_Bar):
    """Counts a run's steps, of which some may be ``done`` before it starts."""

    def __init__(self, steps: int, done: int) -> None:
        super().__init__(steps, done, "{n}/{total}, ", leave=True)

    def advance(self) -> None:
        self._bar.update()

    def show(self, step: int, throughput: str, metrics: Mapping[str, float]) -> None:
        """Show the throughput and the first few ``metrics``."""
        headline = [f"{name} {value:.3f}" for name, value in list(metrics.items())[:_HEADLINE_METRICS]]
        seconds_per_step = (time.monotonic() - self._started) / (step - self._done)
        left = tqdm.format_interval(seconds_per_step * (self._total - step))
        position = f"step {step}/{self._total}, {left} left"
        self._show(", ".join([throughput, *headline]), position, last=step == self._total)


@contextmanager
def policy_warnings_as_lines() -> Iterator[None]:
    """Print each PolicyWarning above the bar, without a source line, which would be none of the user's."""
    with warnings.catch_warnings():
        show_other = warnings.showwarning

        def show(message: Warning | str, category: type[Warning], *rest: Any, **options: Any) -> None:
            if issubclass(category, PolicyWarning):
                tqdm.write(f"Warning: {' '.join(str(message).splitlines())}", file=sys.stderr)
            else:
                with tqdm.external_write_mode(file=sys.stderr):
                    show_other(message, category, *rest, **options)

        warnings.showwarning = show
        yield


class ProductProgress(_Bar):
    """Counts Hessian-vector products through parts whose lengths are only estimates."""

    def __init__(self, expected: int) -> None:
        super().__init__(expected, 0, "", leave=False)
        self._label, self._end_of_part, self._products = "", 0, 0

    def begin(self, label: str, expected: int) -> None:
        """Start a part, whether or not the previous one took as many products as was expected."""
        self._bar.update(self._end_of_part - self._done)
        self._label, self._done = label, self._end_of_part
        self._end_of_part += expected

    def advance(self) -> None:
        self._products += 1
        # A part that runs over holds the bar still, while the count goes on.
        step = int(self._done < self._end_of_part)
        self._done += step
        position = f"{100 * self._done // self._total}%"
        self._show(f"{self._label}, product {self._products}", position, refresh=not step)
        self._bar.update(step)
