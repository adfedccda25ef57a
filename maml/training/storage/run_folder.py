"""Where a run's files are, and who may write them."""

import json
import os
import shlex
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from maml.atomic import atomic_write
from maml.errors import UserError

_OTHER_FOLDER = "Choose another folder with hydra.run.dir=DIR (in a sweep, hydra.sweep.dir=DIR)."


def _file(name: str) -> Any:
    """A property for a file's path, so that the path follows a folder that is renamed."""
    return property(lambda folder: folder.path / name)


class RunFolder:
    config: Path = _file("config.yaml")
    inventory: Path = _file("data.json")
    result: Path = _file("result.json")
    task_scores: Path = _file("task_scores.json")
    earlier_results: Path = _file("earlier_results.jsonl")
    kernel_report: Path = _file("kernels.txt")
    kernel_plan: Path = _file("kernel_plan.json")
    trace: Path = _file("trace.json")
    last: Path = _file("checkpoints/last.pt")
    best: Path = _file("checkpoints/best.pt")
    previous: Path = _file("checkpoints/previous.pt")

    def __init__(self, path: Path) -> None:
        self._path = path
        # Of the folder itself, while it is locked. It stays valid when the folder is renamed.
        self._descriptor: int | None = None

    @property
    def path(self) -> Path:
        """While this object holds the lock, it follows the folder to a new name."""
        if self._descriptor is not None and not _is_at(self._descriptor, self._path):
            moved = _path_of(self._descriptor)
            if not _is_at(self._descriptor, moved):
                self._descriptor = None
                raise UserError(
                    f"{self._path} was deleted, or moved to another disk, while the run was writing to it. "
                    "If it was moved, go on with: maml train resume=ITS_NEW_PLACE"
                )
            self._path = moved
        return self._path

    @property
    def checkpoints(self) -> list[Path]:
        """The checkpoint files that exist."""
        return [file for file in (self.last, self.best, self.previous) if os.path.exists(file)]

    @property
    def event_files(self) -> list[Path]:
        return sorted(self.path.glob("events.out.tfevents.*.maml*"))

    def holds_run(self) -> bool:
        return os.path.exists(self.config) or bool(self.checkpoints)

    def holds_work(self) -> bool:
        """Whether a new run would overwrite anything but a start that failed before its first checkpoint."""
        failed_start = bool(self.event_files) and not self.checkpoints
        failed_start &= not any(map(os.path.exists, (self.result, self.earlier_results)))
        return self.holds_run() and not failed_start

    def read_result(self) -> dict[str, Any]:
        return read_json(self.result)

    def read_task_scores(self, result: dict[str, Any]) -> list[float]:
        """Empty unless they were stored with this ``result``."""
        stored = read_json(self.task_scores)
        return stored.get("scores", []) if stored.get("result") == result else []

    def read_inventory(self) -> dict[str, Any] | None:
        return read_json(self.inventory) or None

    def set_result_aside(self) -> None:
        """The run goes on, so it is no longer finished. Its result joins the earlier ones."""
        if result := self.read_result():
            earlier = (
                self.earlier_results.read_text("utf-8", "replace") if self.earlier_results.exists() else ""
            )
            replace_text(self.earlier_results, earlier + json.dumps(result))
        self.result.unlink(missing_ok=True)

    def finished_result(self, steps: int) -> dict[str, Any] | None:
        """The result, if it is that of ``steps`` steps."""
        result = self.read_result()
        return result if result.get("step") == steps else None

    def check_unused(self) -> None:
        if self.holds_work():
            raise UserError(
                f"{self.path} already holds a run, and a new one would overwrite it. {_OTHER_FOLDER} "
                f"To go on with that run: maml train resume={shlex.quote(str(self.path))}"
            )

    def claim(self, config_yaml: str) -> None:
        """Start a run in the locked folder by writing its config. Refuses a folder that holds one."""
        self.check_unused()
        with self.writing():
            for file in (*self.event_files, self.inventory):  # Of a start that failed.
                file.unlink(missing_ok=True)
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
            with suppress(OSError):  # Windows opens no folder, but neither renames one that is in use.
                self._descriptor = os.open(self.path, os.O_RDONLY)
                stack.callback(os.close, self._descriptor)
                stack.callback(setattr, self, "_descriptor", None)
            yield

    @contextmanager
    def writing(self, advice: Callable[[], str] = lambda: _OTHER_FOLDER) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(f"Cannot write to {self.path}: {error.strerror}. {advice()}") from error


def replace_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(f"{text}\n".encode())


def read_json(path: Path) -> dict[str, Any]:
    """Empty if the file is missing or damaged."""
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _is_at(descriptor: int, path: Path) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(path))
    except OSError:
        return False


def _path_of(descriptor: int) -> Path:
    if sys.platform == "darwin":
        import fcntl

        return Path(os.fsdecode(fcntl.fcntl(descriptor, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0")))
    return Path(os.path.realpath(f"/proc/self/fd/{descriptor}"))
