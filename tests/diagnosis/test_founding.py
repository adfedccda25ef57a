"""The five founding reports: against float64, against kernels that refuse, and at full size on CUDA."""

from functools import cache

import pytest
import torch

from maml import KernelError, Policy, PolicyWarning
from maml.diagnosis.doctor.examination import TOLERANCE, reference, relative_errors
from maml.diagnosis.doctor.reported_failures import CASES
from maml.kernels import patches
from maml.kernels.rules import first_choice
from tests.support.conv_case import ROUTES, ConvCase
from tests.support.dispatch import Recorder, has_onednn
from tests.support.refusing import refusing

SIZE = 12
MAML, LARGE, TRANSPOSED, HOOK, LSTM = CASES
NOT_SUPPORTED = "CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input."
# What each report's user got.
ERRORS = {
    MAML: NOT_SUPPORTED,
    LARGE: NOT_SUPPORTED,
    TRANSPOSED: "cuDNN requires contiguous weight tensor",
    HOOK: "Unable to find a valid cuDNN algorithm to run convolution",
    LSTM: "cudnn RNN backward can only be called in training mode",
}

each_route = pytest.mark.parametrize("route", ROUTES)
needs_onednn = pytest.mark.skipif(not has_onednn(), reason="needs oneDNN")
expected = cache(reference)


def cases(*chosen):
    return pytest.mark.parametrize("case", chosen, ids=lambda case: case.prepare.__name__)


def run(case, route, dtype=torch.float32, size=SIZE, device="cpu"):
    computation = case.set_up(size, dtype, torch.device(device))
    with Policy(route) as policy:
        results = computation()
    return max(relative_errors(results, expected(case, size)).values()), policy.report()


@pytest.mark.slow
@cases(*CASES)
@each_route
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 1e-4)], ids=str)
def test_each_route_agrees_with_float64(case, route, dtype, tolerance):
    error, report = run(case, route, dtype)
    assert error < tolerance
    assert {row.route for row in report.rows} == {"cudnn" if route == "auto" else route}


@cases(MAML, LARGE, TRANSPOSED, HOOK)
@pytest.mark.parametrize(
    ("refusers", "rescuer"), [(("cudnn",), "contiguous"), (("cudnn", "contiguous"), "native")]
)
def test_only_the_refused_calls_move_on(case, refusers, rescuer):
    with (
        refusing(ERRORS[case], lambda _, direction: direction == "weight_gradient", refusers),
        pytest.warns(PolicyWarning, match=ERRORS[case][:25]),
    ):
        error, report = run(case, "auto")
    assert error < 1e-4
    assert report.fallbacks == report.calls_by_route[rescuer] > 0
    for row in report.rows:
        assert row.route == (rescuer if row.direction == "weight_gradient" else "cudnn")


def test_the_report_and_the_error_name_the_transposed_layer():
    with refusing(ERRORS[TRANSPOSED]), pytest.warns(PolicyWarning):
        _, report = run(TRANSPOSED, "auto")
    with refusing(ERRORS[TRANSPOSED]), pytest.raises(KernelError) as raised:
        run(TRANSPOSED, "cudnn")
    for text in (str(report), str(raised.value)):
        assert all(part in text for part in ("conv_transpose2d 4x16x12x12 * 16x8x4x4", "forward", "cudnn"))
    assert ERRORS[TRANSPOSED] in str(raised.value)
    assert "patches times a matrix" in str(report)


class OldCudnn(Recorder):
    """Refuses below autograd, so that stock PyTorch meets the refusal too."""

    def __init__(self, text, when):
        super().__init__()
        self.text, self.when = text, when

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if self.when(func.overloadpacket.__name__, args):
            raise RuntimeError(self.text)
        return super().__torch_dispatch__(func, types, args, kwargs)


def image_as_filter(name, args):
    return name == "convolution" and args[1].shape[-1] >= SIZE


def fused_rnn_backward(name, args):
    """Without the train flag, as cuDNN refuses it."""
    return name == "mkldnn_rnn_layer_backward" and not args[18]


@pytest.mark.parametrize(
    ("case", "when"),
    [
        (LARGE, image_as_filter),
        (TRANSPOSED, image_as_filter),
        pytest.param(LSTM, fused_rnn_backward, marks=needs_onednn),
    ],
    ids=["2", "3", "5"],
)
def test_the_call_that_stops_stock_pytorch_is_never_made(case, when):
    expected(case, SIZE)
    with OldCudnn(ERRORS[case], when):
        with pytest.raises(RuntimeError, match=ERRORS[case]):
            run(case, "stock")
        error, report = run(case, "cudnn")
    assert error < 1e-4
    assert report.fallbacks == 0


@needs_onednn
@pytest.mark.parametrize(
    ("side", "channels", "route"), [(3591, 1, "native"), (256, 1, "cudnn"), (256, 64, "cudnn")]
)
def test_auto_keeps_a_large_image_of_few_channels_from_onednn(side, channels, route):
    size = (1, channels, side, side)
    shape = ConvCase(size, (channels, channels, 3, 3), (1, 1), (1, 1), (1, 1)).shape(size, torch.float32)
    assert first_choice(shape, "weight_gradient")[0].route == route


def test_the_large_image_is_unfolded_within_the_cap(monkeypatch):
    # A cap as small beside this image as the real one is beside 3591x3591.
    side = 96
    cap = patches.SCRATCH_BYTES * side**2 // LARGE.full_size**2
    monkeypatch.setattr(patches, "SCRATCH_BYTES", cap)
    expected(LARGE, side)
    with Recorder() as recorder:
        error, _ = run(LARGE, "native", size=side)
    assert error < 1e-4
    assert max(matrix.nbytes for name, args in recorder.calls if name == "bmm" for matrix in args) <= cap


@pytest.mark.cuda
@cases(*CASES)
@each_route
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-9), (torch.float32, TOLERANCE)], ids=str)
def test_full_size_on_cuda(case, route, dtype, tolerance):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    error, report = run(case, route, dtype, case.full_size, "cuda")
    assert error < tolerance
    assert route == "auto" or {row.route for row in report.rows} == {route}
    if case is LARGE and route == "native":  # cuDNN takes what workspace it likes.
        assert torch.cuda.max_memory_allocated() - before < 40 * case.full_size**2 * dtype.itemsize
