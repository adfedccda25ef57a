import os
from pathlib import Path

import pytest
import torch

from maml import UserError
from maml.training.storage.checkpoint import (
    FORMAT_VERSION,
    DamagedCheckpoint,
    load_checkpoint,
    save_checkpoint,
)


def test_a_failed_write_leaves_the_earlier_checkpoint(tmp_path):
    class Interrupts:
        def __reduce__(self):
            raise KeyboardInterrupt

    path = tmp_path / "last.pt"
    save_checkpoint(path, {"step": 1, "config": {}})
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(path, {"step": 2, "model": Interrupts()})

    assert load_checkpoint(path)["step"] == 1
    assert list(tmp_path.iterdir()) == [path]


def test_every_format_has_stored_runs_to_be_tested_on():
    stored = {folder.name for folder in (Path(__file__).parents[1] / "fixtures").glob("format_*")}
    assert stored == {f"format_{version}" for version in range(1, FORMAT_VERSION + 1)}


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"format_version": FORMAT_VERSION + 1}, tmp_path / "new.pt")
    with pytest.raises(UserError, match="Upgrade"):
        load_checkpoint(tmp_path / "new.pt")


@pytest.mark.parametrize("hard_links", [True, False])
def test_the_earlier_checkpoint_is_kept(tmp_path, monkeypatch, hard_links):
    def refuse(*_):
        raise PermissionError

    if not hard_links:
        monkeypatch.setattr(os, "link", refuse)
    last, previous = tmp_path / "last.pt", tmp_path / "previous.pt"
    for step in (1, 2, 3):
        save_checkpoint(last, {"step": step, "config": {}}, keep_as=previous)
    assert {file.name: load_checkpoint(file)["step"] for file in tmp_path.iterdir()} == {
        "last.pt": 3,
        "previous.pt": 2,
    }


def test_the_file_and_then_its_name_reach_the_disk(tmp_path, monkeypatch):
    path, synced = tmp_path / "last.pt", []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, path.exists())))
    save_checkpoint(path, {})
    assert synced == [(path.stat().st_ino, False), (tmp_path.stat().st_ino, True)]


def test_no_damage_goes_unnoticed(tmp_path):
    path, weight = tmp_path / "last.pt", torch.arange(64.0)
    save_checkpoint(path, {"step": 1, "config": {}, "weight": weight})
    whole = path.read_bytes()
    flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in range(0, len(whole), 7)]
    refused = 0
    for content in (b"", whole[:100], whole[:-30], bytes(len(whole)), *flipped):
        path.write_bytes(content)
        try:
            state = load_checkpoint(path)
        except DamagedCheckpoint:
            refused += 1
        else:  # The bit was in padding, or in a time stamp.
            assert state["step"] == 1
            assert torch.equal(state["weight"], weight)
    assert refused > 64 * 4 // 7


def test_loading_executes_nothing(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    torch.save({"format_version": 1, "step": 1, "config": {}, "model": Makes()}, tmp_path / "last.pt")
    with pytest.raises(DamagedCheckpoint):
        load_checkpoint(tmp_path / "last.pt")
    assert not (tmp_path / "made").exists()


@pytest.mark.cuda
def test_a_checkpoint_from_a_gpu_holds_cpu_tensors(tmp_path):
    save_checkpoint(tmp_path / "last.pt", {"optimizer": {"state": [torch.ones(2, device="cuda")]}})
    assert torch.load(tmp_path / "last.pt", weights_only=True)["optimizer"]["state"][0].device.type == "cpu"
