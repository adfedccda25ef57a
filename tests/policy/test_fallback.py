import warnings
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

import maml
from tests.support.conv_case import KERNEL_ROUTES
from tests.support.refusing import refusing

NOT_SUPPORTED = (
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED. This error may appear if you passed in a non-contiguous input."
)
LASTING = [
    NOT_SUPPORTED,
    "cuDNN error: CUDNN_STATUS_NOT_SUPPORTED_SHAPE",
    "cuDNN requires contiguous weight tensor",
    "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, but got false.",
    "could not create a primitive descriptor for a convolution forward propagation primitive",
]
PASSING = [
    "GET was unable to find an engine to execute this computation",
    "FIND was unable to find an engine to execute this computation",
    "Unable to find a valid cuDNN algorithm to run convolution",
    "cuDNN Frontend error: [cudnn_frontend] Error: No execution plans support the graph.",
    "No valid engine configs for ConvFwd_",
    "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
    "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
    "cuDNN error: CUDNN_STATUS_EXECUTION_FAILED_CUDART",
    "CUDA out of memory. Tried to allocate 2.00 GiB",
    "DefaultCPUAllocator: can't allocate memory: you tried to allocate 99 bytes",
]
FATAL = [
    "CUDA error: an illegal memory access was encountered",
    "CUDA error: device-side assert triggered",
    "CUDA error: misaligned address",
    "CUDA error: unspecified launch failure",
    "CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`",
    "cuDNN error: CUDNN_STATUS_BAD_PARAM",
    "something that no one has seen before",
]
pytestmark = pytest.mark.filterwarnings("ignore::maml.PolicyWarning")


def second_order(policy=None, batch=3, transposed=False):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(batch, 4, 11, 9, generator=generator, dtype=torch.float64).requires_grad_()
    w = torch.randn(4, 2, 3, 3, generator=generator, dtype=torch.float64).requires_grad_()
    conv = F.conv_transpose2d if transposed else F.conv2d
    with policy or nullcontext():
        loss = conv(x, w, w[:, 0, 0, 0], stride=2, padding=1, groups=2).tanh().sum()
    first = torch.autograd.grad(loss, (x, w), create_graph=True)
    return torch.autograd.grad(sum(g.square().sum() for g in first), (x, w))


def routes(policy, direction):
    return {row.route for row in policy.report().rows if row.direction == direction}


@pytest.mark.parametrize("text", LASTING + PASSING)
def test_only_the_refused_direction_moves_on_and_only_a_lasting_refusal_is_remembered(text):
    policy = maml.Policy()
    with refusing(text, lambda shape, direction: direction == "weight_gradient") as refused:
        torch.testing.assert_close(second_order(policy), second_order())
    assert routes(policy, "weight_gradient") == {"native"}
    assert routes(policy, "forward") == routes(policy, "input_gradient") == {"cudnn"}
    assert [route for route, *_ in refused[:3]] == ["cudnn", "contiguous", "contiguous"]
    assert len(refused) == (3 if text in LASTING else 9)
    assert policy.report().fallbacks == policy.report().calls_by_route["native"] == 3

    second_order(policy)
    assert ("cudnn" in routes(policy, "weight_gradient")) == (text in PASSING)


def test_a_copy_comes_before_the_native_kernel():
    policy = maml.Policy()
    with refusing(NOT_SUPPORTED, routes=("cudnn",)):
        torch.testing.assert_close(second_order(policy), second_order())
    assert {row.route for row in policy.report().rows} == {"contiguous"}


def test_a_refusal_from_aten_itself_is_caught():
    class NoConvolution(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if "convolution" in str(func):
                raise RuntimeError(NOT_SUPPORTED)
            return func(*args, **(kwargs or {}))

    with NoConvolution():
        result = second_order(maml.Policy())
    torch.testing.assert_close(result, second_order())


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("most", "cut"), [(600, "1 of 3 samples"), (300, "pixel tiles")])
def test_the_last_resort_is_pieces_by_batch_and_then_by_tile(most, cut, transposed):
    policy, limit = maml.Policy(), most * (3 if transposed else 1)

    def too_large(shape, direction):
        return max(torch.Size(shape.input).numel(), torch.Size(shape.output).numel()) > limit

    with refusing("CUDA out of memory.", too_large, KERNEL_ROUTES, torch.OutOfMemoryError):
        result = second_order(policy, transposed=transposed)
    torch.testing.assert_close(result, second_order(transposed=transposed))
    assert all(cut in row.kernel for row in policy.report().rows)


def test_it_warns_once_per_shape_at_the_users_line():
    policy = maml.Policy()
    with refusing(PASSING[0]), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for batch in (1, 2, 1, 2):
            second_order(policy, batch)
    assert [w.category for w in caught] == [maml.PolicyWarning] * 2
    assert all(part in str(caught[0].message) for part in ("1x4x11x9", "forward", "native", PASSING[0]))
    assert caught[0].filename == __file__


@pytest.mark.parametrize("package", [maml, torch])
def test_a_file_whose_name_starts_like_a_library_is_the_users(package):
    script = f"{package.__path__[0]}_demo.py"
    code = compile("F.conv1d(torch.ones(1, 1, 3), torch.ones(1, 1, 2))", script, "exec")
    with refusing(PASSING[0]), maml.Policy(), pytest.warns(maml.PolicyWarning) as caught:
        exec(code)
    assert caught[0].filename == script


@pytest.mark.parametrize("text", FATAL)
def test_nothing_is_tried_after_any_other_error(text):
    with refusing(text) as refused, pytest.raises(RuntimeError) as raised:
        second_order(maml.Policy())
    assert (type(raised.value), str(raised.value), len(refused)) == (RuntimeError, text, 1)


@pytest.mark.parametrize("arguments", [{"route": "cudnn"}, {"pins": [maml.Pin("cudnn")]}])
def test_a_forced_route_never_falls_back(arguments):
    policy = maml.Policy(**arguments)
    with refusing(NOT_SUPPORTED) as refused, pytest.raises(maml.KernelError) as raised:
        second_order(policy)
    assert len(refused) == 1
    assert all(part in str(raised.value) for part in ("3x4x11x9", "forward", NOT_SUPPORTED))
    torch.testing.assert_close(second_order(policy), second_order())


def test_when_every_route_fails_the_error_has_what_each_said():
    policy = maml.Policy()
    for _ in range(2):
        with (
            refusing(NOT_SUPPORTED, routes=("cudnn",)),
            refusing(LASTING[2], routes=("contiguous",)),
            refusing("CUDA out of memory.", routes=("native",), kind=torch.OutOfMemoryError),
            pytest.raises(maml.KernelError) as raised,
        ):
            second_order(policy)
        assert isinstance(raised.value, torch.OutOfMemoryError)
        heading, *lines = str(raised.value).splitlines()
        assert "forward of conv2d 3x4x11x9" in heading
        for route, text in zip(KERNEL_ROUTES, (NOT_SUPPORTED, LASTING[2], "out of memory"), strict=True):
            assert any(line.strip().startswith(route) and text in line for line in lines)
    torch.testing.assert_close(second_order(policy), second_order())
