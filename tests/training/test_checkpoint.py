import pytest
import torch

from maml.errors import UserError
from maml.training.checkpoint import FORMAT_VERSION, load_checkpoint, save_checkpoint


def test_a_failed_write_leaves_the_earlier_checkpoint(tmp_path):
    class Interrupts:
        def __reduce__(self):
            raise KeyboardInterrupt

    path = tmp_path / "last.pt"
    save_checkpoint(path, {"step": 1})
    with pytest.raises(KeyboardInterrupt):
        save_checkpoint(path, {"step": 2, "model": Interrupts()})

    assert load_checkpoint(path)["step"] == 1
    assert list(tmp_path.iterdir()) == [path]


def test_a_newer_format_is_refused(tmp_path):
    torch.save({"format_version": FORMAT_VERSION + 1}, tmp_path / "new.pt")
    with pytest.raises(UserError, match="Upgrade"):
        load_checkpoint(tmp_path / "new.pt")


@pytest.mark.cuda
def test_a_checkpoint_from_a_gpu_holds_cpu_tensors(tmp_path):
    save_checkpoint(tmp_path / "last.pt", {"optimizer": {"state": [torch.ones(2, device="cuda")]}})
    assert load_checkpoint(tmp_path / "last.pt")["optimizer"]["state"][0].device.type == "cpu"
