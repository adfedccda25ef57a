"""Captum's integrated gradients on an LSTM in eval mode."""

import runpy
from pathlib import Path

import pytest
import torch

from maml import Policy
from tests.support.conv_case import random_tensor
from tests.support.derivatives import assert_near
from tests.support.dispatch import Recorder, has_onednn
from tests.support.rnn_case import DEEP, Reader, seeded

attr = pytest.importorskip("captum.attr")

REFUSAL = "cudnn RNN backward can only be called in training mode"


class LikeCudnn(Recorder):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.__name__.startswith("mkldnn_rnn_layer_backward") and not args[18]:  # The train flag.
            raise RuntimeError(REFUSAL)
        return super().__torch_dispatch__(func, types, args, kwargs)


def attribute(dtype, device="cpu"):
    model = seeded(Reader("lstm", **DEEP), dtype, device).eval()
    x = random_tensor((2, 5, 3), 0, dtype, device=device)
    result = attr.IntegratedGradients(model).attribute(x, target=1, n_steps=20, return_convergence_delta=True)
    assert not any(module.training for module in model.modules())
    return result


def check_attributions(device):
    expected, _ = attribute(torch.float64)
    with Policy():
        actual, shortfall = attribute(torch.float32, device)
    assert expected.abs().max() > 0.01
    tolerance = 1e-5 if device == "cpu" else 5e-3  # cuDNN may use TF32.
    assert_near([actual], [expected], tolerance)
    assert shortfall.abs().max() < tolerance


def test_attributions_are_those_of_eval_mode():
    check_attributions("cpu")


@pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")
def test_the_vendor_kernel_gets_the_train_flag_that_its_backward_needs():
    with LikeCudnn() as vendor:
        with pytest.raises(RuntimeError, match=REFUSAL):
            attribute(torch.float32)
        vendor.calls.clear()
        check_attributions("cpu")
    assert "mkldnn_rnn_layer_backward" in vendor.names()


@pytest.mark.cuda
@pytest.mark.gpu
def test_attributions_on_cuda():
    check_attributions("cuda")
    assert torch.backends.cudnn.enabled


def test_the_example_finds_the_step_that_decides_the_label(capsys):
    with torch.random.fork_rng():
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "captum_lstm.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "depends on step 3, and Captum points at step 3" in printed
    assert ("for the first derivative too" if has_onednn() else "time loop") in printed
