"""The commands work from a checkout that is not installed."""

import json
import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]


def uninstalled(folder, *arguments):
    """With -S, Python reads no .pth file, and so misses an editable install."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(site.getsitepackages())}
    command = [sys.executable, "-S", *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


def test_a_script_trains_from_any_folder(tmp_path):
    pytest.importorskip("hydra")
    brief = ("trainer.steps=2", "trainer.validation_tasks=2", "trainer.test_tasks=2", "device=cpu")
    done = uninstalled(tmp_path, ROOT / "scripts/train.py", "task=sinusoid", *brief, "hydra.run.dir=run")
    assert done.returncode == 0, done.stderr
    assert json.loads((tmp_path / "run/result.json").read_bytes())["step"] == 2


def test_the_configs_are_the_checkouts():
    done = uninstalled(ROOT, "-c", "from importlib.resources import files; print(files('maml.configs'))")
    assert Path(done.stdout.strip()) == (ROOT / "configs").resolve(), done.stderr
