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


class Progress:
    def __init__(self, steps: int, unit: str, done: int = 0) -> None:
        self._steps, self._done_before = steps, done
        self._unit = unit
        self._started = time.monotonic()
        self._next_line = self._started
        self._bar = tqdm(
            total=steps,
            initial=done,
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            dynamic_ncols=True,
            smoothing=0,  # The mean over the whole run, so that the time left includes validation.
            bar_format="{percentage:3.0f}%|{bar}| {n}/{total}, {remaining} left{postfix}",
        )

    def advance(self) -> None:
        self._bar.update()

    def show(self, step: int, metrics: Mapping[str, float], units_per_second: float) -> None:
        """Show the throughput and the first few ``metrics``."""
        headline = [f"{name} {value:.3f}" for name, value in list(metrics.items())[:_HEADLINE_METRICS]]
        status = ", ".join([f"{units_per_second:.1f} {self._unit}/s", *headline])
        now = time.monotonic()
        if not self._bar.disable:
            self._bar.set_postfix_str(status, refresh=False)
        elif now >= self._next_line or step == self._steps:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            seconds_per_step = (now - self._started) / (step - self._done_before)
            left = tqdm.format_interval(seconds_per_step * (self._steps - step))
            self.say(f"step {step}/{self._steps}, {left} left, {status}")

    def say(self, line: str) -> None:
        """Print a line that stays, above the bar."""
        tqdm.write(line, file=sys.stdout)
        sys.stdout.flush()

    def close(self) -> None:
        self._bar.close()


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


class ProductProgress:
    """Counts Hessian-vector products through parts whose lengths are only estimates."""

    def __init__(self, expected: int) -> None:
        self._expected, self._done, self._end_of_part = expected, 0, 0
        self._label = ""
        self.products = 0
        self._next_line = time.monotonic()
        self._bar = tqdm(
            total=expected,
            file=sys.stdout,
            disable=not sys.stdout.isatty(),
            dynamic_ncols=True,
            smoothing=0,
            leave=False,
            bar_format="{percentage:3.0f}%|{bar}| {remaining} left{postfix}",
        )

    def begin(self, label: str, expected: int) -> None:
        """Start a part, whether or not the previous one took as many products as was expected."""
        self._bar.update(self._end_of_part - self._done)
        self._label, self._done = label, self._end_of_part
        self._end_of_part += expected

    def advance(self) -> None:
        self.products += 1
        # A part that runs over holds the bar still, while the count goes on.
        step = int(self._done < self._end_of_part)
        self._done += step
        status = f"{self._label}, product {self.products}"
        if not self._bar.disable:
            self._bar.set_postfix_str(status, refresh=not step)
            self._bar.update(step)
        elif (now := time.monotonic()) >= self._next_line:
            self._next_line = now + _SECONDS_BETWEEN_LINES
            print(f"{100 * self._done // self._expected}%, {status}", flush=True)

    def close(self) -> None:
        self._bar.close()
