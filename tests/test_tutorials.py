"""Each tutorial is followed as a reader would: its files are saved, and its commands run in a shell."""

import csv
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.test_docs import ROOT
from tests.test_docs_commands import save_files, tokens

pytestmark = pytest.mark.slow


def follow(tutorial, folder, changes):
    """Returns what the commands print. `changes` to their text keep them short and off the network."""
    page = ROOT / "docs" / "tutorials" / tutorial
    save_files(page, folder)
    script = "".join(token.content for token in tokens(page) if token.type == "fence" and token.info == "sh")
    for old, new in changes.items():
        assert old in script
        script = script.replace(old, new)
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        ["sh", "-ec", script], cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def rows(file):
    return list(csv.DictReader(file.read_text(encoding="utf-8").splitlines()))


def test_photos_are_labelled_alike_by_the_command_and_by_the_exported_file(tmp_path):
    pytest.importorskip("onnxruntime")
    from tests.support.backbones import photo, save_photos, save_timm

    save_timm(tmp_path / "tiny")
    save_photos(tmp_path / "labelled", {"bag": 2, "dress": 2})
    (tmp_path / "unlabelled").mkdir()
    for kind, name in enumerate(("00.png", "03.png")):
        photo(kind, 9).save(tmp_path / "unlabelled" / name)
    changes = {
        "python examples/garment_folders.py": "",
        "maml predict": "maml predict model=tiny",
        "facebook/dinov2-small": "tiny",
    }
    printed = follow("photos.md", tmp_path, changes)
    assert printed.endswith("unlabelled/00.png bag\nunlabelled/03.png dress\n")
    assert [row["label"] for row in rows(tmp_path / "labels.csv")] == ["bag", "dress"]


def test_an_own_rule_has_the_right_gradient_and_is_swept(tmp_path):
    brief = "task=short_sinusoid trainer.steps=2 trainer.validation_tasks=2 trainer.test_tasks=2"
    printed = follow("own-method.md", tmp_path, {"task=short_sinusoid": brief, "0.003,0.02,0.1": "0.003,0.1"})
    exact, difference = map(float, re.findall(r"^(?:meta-gradient|finite difference) +(\S+)", printed, re.M))
    assert exact == pytest.approx(difference, rel=1e-5)
    assert abs(exact) > 0.01
    assert [row["seeds"] for row in rows(tmp_path / "sweep" / "summary.csv")] == ["2"] * 4


def test_the_penalty_flattens_the_loss_in_a_plain_loop_in_lightning_and_in_two_processes(tmp_path):
    pytest.importorskip("lightning")
    printed = follow("own-loop.md", tmp_path, {})
    page = (ROOT / "docs" / "tutorials" / "own-loop.md").read_text(encoding="utf-8")
    found, (plain, penalised) = (
        [float(value) for value in re.findall(r"largest eigenvalue ([\d.]+)", text)]
        for text in (printed, page)
    )
    assert found == pytest.approx([plain, penalised, penalised, penalised], rel=0.05)
    assert 0 < penalised < plain
