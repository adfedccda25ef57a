import torch

from maml.diagnosis.doctor import machine


def test_a_cudnn_that_does_not_suit_the_gpu_is_reported(monkeypatch):
    def refuse():
        raise RuntimeError("not compatible with devices with SM < 7.5")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.backends.cudnn, "version", refuse)
    assert "cuDNN unusable (not compatible" in machine._versions()
