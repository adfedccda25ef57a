"""Checkpoints that earlier releases wrote. A new format adds a folder, and the old ones never change."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.commands import main

FIXTURES = Path(__file__).parents[1] / "fixtures"
VERSIONS = range(1, len(list(FIXTURES.glob("format_*"))) + 1)


@pytest.mark.filterwarnings("ignore:.*Ignoring the kernel plan")
@pytest.mark.parametrize("family", ["meta", "gan"])
@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_run_opens_whole(tmp_path, version, family):
    run = shutil.copytree(FIXTURES / f"format_{version}" / family, tmp_path / "run")
    stored = torch.load(run / "checkpoints" / "best.pt", weights_only=True)
    assert stored["format_version"] == version

    assert main(["evaluate", f"run={run}", f"output={tmp_path / 'test.json'}"]) == 0
    # One more step shows the optimiser's state, the schedule and the episodes at once.
    assert main(["train", f"resume={run}", f"trainer.steps={stored['step'] + 1}"]) == 0

    expected = json.loads((run / "expected.json").read_text())
    tested = json.loads((tmp_path / "test.json").read_text())
    assert {key: tested[key] for key in expected["test"]} == pytest.approx(expected["test"], rel=1e-3)
    weights = torch.load(run / "checkpoints" / "last.pt", weights_only=True)["model"]
    for name, change in expected["next_change"].items():
        ours = (weights[name] - stored["model"][name]).flatten()
        torch.testing.assert_close(ours, torch.tensor(change), rtol=1e-2, atol=1e-6)
