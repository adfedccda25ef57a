"""Build the wheel from the sdist, install it, and train with it outside the checkout.

The wheel goes into an environment of its own, which borrows this one's dependencies.
"""

import json
import os
import site
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]

_FOLDERS = {"maml": "maml", "configs": "maml/configs"}
_OWN_TASK = "# @package _global_\ndefaults: [sinusoid, _self_]\ntask: mine\ndata: {shots: 3}\n"
_QUICK_META = ("trainer.steps=2", "trainer.validation_tasks=2", "trainer.test_tasks=2")
_QUICK_GAN = ("trainer.steps=2", "trainer.validation_samples=64", "trainer.test_samples=64")


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        _run(folder, sys.executable, "-m", "build", "--outdir", "dist", ROOT)
        (wheel,) = folder.glob("dist/*.whl")
        with zipfile.ZipFile(wheel) as archive:
            if missing := missing_files(ROOT, archive.namelist()):
                sys.exit(f"The wheel lacks {', '.join(missing)}. See [tool.setuptools] in pyproject.toml.")
        _train(_install(wheel, folder), folder)
        print(f"{wheel.name} is complete, and ran a task from a --config-dir and a sweep.")


def missing_files(root: Path, packed: list[str]) -> list[str]:
    wanted = {
        f"{package}/{path.relative_to(root / source).as_posix()}"
        for source, package in _FOLDERS.items()
        for path in (root / source).rglob("*")
        if path.suffix in (".py", ".yaml")
    }
    return sorted({*wanted, "maml/py.typed"} - set(packed))


def _install(wheel: Path, folder: Path) -> Path:
    """Returns the ``maml`` command."""
    venv.create(folder / "venv", symlinks=True)
    python = folder / "venv/bin/python"
    _run(folder, sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", wheel)
    # Python does not read the .pth files of a folder that is added so, and thus misses an editable install.
    (packages,) = folder.glob("venv/lib/*/site-packages")
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))
    origin = _run(folder, python, "-c", "import importlib.util as u; print(u.find_spec('maml').origin)")
    if not Path(origin.strip()).is_relative_to(packages):
        sys.exit(f"The check would run {origin.strip()}, which is not the wheel's.")
    return python.with_name("maml")


def _train(maml: Path, folder: Path) -> None:
    (folder / "mine/task").mkdir(parents=True)
    (folder / "mine/task/mine.yaml").write_text(_OWN_TASK, encoding="utf-8-sig")
    _run(folder, maml, "train", "--config-dir", "mine", "task=mine", *_QUICK_META, "hydra.run.dir=run")
    _run(folder, maml, "train", "-m", "task=gan_toy", "seed=0,1", *_QUICK_GAN, "hydra.sweep.dir=sweep")
    for run in ("run", "sweep/0", "sweep/1"):
        if json.loads((folder / run / "result.json").read_bytes())["step"] != 2:
            sys.exit(f"{run} did not take its two steps.")


def _run(folder: Path, *command: str | Path) -> str:
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nFailed: {' '.join(map(str, command))}")
    return done.stdout


if __name__ == "__main__":
    main()
