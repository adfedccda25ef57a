"""Where a run's files are, and who may write them."""

import json
import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from maml.atomic import atomic_write
from maml.errors import UserError

_OTHER_FOLDER = "Choose another folder with hydra.run.dir=DIR (in a sweep, hydra.sweep.dir=DIR)."


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / "config.yaml"

    @property
    def kernel_report(self) -> Path:
        return self.path / "kernels.txt"

    @property
    def kernel_plan(self) -> Path:
        return self.path / "kernel_plan.json"

    @property
    def result(self) -> Path:
        return self.path / "result.json"

    @property
    def trace(self) -> Path:
        return self.path / "trace.json"

    @property
    def last(self) -> Path:
        return self.path / "checkpoints" / "last.pt"

    @property
    def best(self) -> Path:
        return self.path / "checkpoints" / "best.pt"

    @property
    def previous(self) -> Path:
        return self.path / "checkpoints" / "previous.pt"

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoint files that exist."""
        return [file for file in (self.last, self.best, self.previous) if os.path.exists(file)]

    def holds_run(self) -> bool:
        return os.path.exists(self.config) or bool(self.checkpoints)

    def read_result(self) -> dict[str, Any]:
        """Empty if there is none, or it is damaged."""
        try:
            result = json.loads(self.result.read_bytes())
        except (OSError, ValueError):
            return {}
        return result if isinstance(result, dict) else {}

    def finished_result(self, steps: int) -> dict[str, Any] | None:
        """The result, if it is that of ``steps`` steps."""
        result = self.read_result()
        return result if result.get("step") == steps else None

    def check_unused(self) -> None:
        if self.holds_run():
            raise UserError(
                f"{self.path} already holds a run, and a new one would overwrite it. {_OTHER_FOLDER} "
                f"To go on with that run: maml train resume={shlex.quote(str(self.path))}"
            )

    def claim(self, config_yaml: str) -> None:
        """Start a run in the locked folder by writing its config. Refuses a folder that holds one."""
        self.check_unused()
        with self.writing():
            replace_text(self.config, config_yaml.rstrip("\n"))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other jobs out. The lock ends with its process, so a killed job leaves none behind."""
        lock = FileLock(self.path / ".lock", blocking=False, thread_local=False)
        with ExitStack() as stack:
            with self.writing():
                self.path.mkdir(parents=True, exist_ok=True)
                try:
                    stack.enter_context(lock)
                except Timeout:
                    raise UserError(
                        f"Another job is writing to {self.path}. Stop it, or wait until it ends. If there is "
                        "none, this file system has kept a killed job's lock: delete .lock in that folder."
                    ) from None
                except NotImplementedError:
                    print(
                        f"Warning: the file system of {self.path} has no locks. "
                        "Make sure that no other job resumes this run.",
                        file=sys.stderr,
                    )
            yield

    @contextmanager
    def writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. {_OTHER_FOLDER}") from error


def replace_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode())
