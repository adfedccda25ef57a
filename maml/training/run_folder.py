"""Where a run's files are, and how they are replaced."""

from dataclasses import dataclass
from pathlib import Path

from maml.atomic import atomic_write
from maml.errors import UserError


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

    def claim(self, config_yaml: str) -> None:
        """Start a run here by writing its config. Refuses a folder that another run has claimed."""
        advice = "Choose another folder with hydra.run.dir=DIR (in a sweep, hydra.sweep.dir=DIR)."
        taken = UserError(f"{self.path} already holds a run, and a new one would overwrite it. {advice}")
        if self.last.exists() or self.best.exists():
            raise taken
        try:
            self.last.parent.mkdir(parents=True, exist_ok=True)
            with self.config.open("x", encoding="utf-8") as file:
                file.write(config_yaml)
        except OSError as error:
            if self.config.exists() and isinstance(error, FileExistsError):
                raise taken from None
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. {advice}") from error


def replace_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode())
