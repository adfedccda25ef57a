"""The time loop, against PyTorch's own float64 layers and against finite differences."""

from itertools import product

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from maml import Policy
from tests.support.conv_case import random_tensor
from tests.support.derivatives import assert_matches_finite_differences, assert_near, derivative
from tests.support.dispatch import Recorder
from tests.support.rnn_case import CELLS, DEEP, KINDS, LENGTHS, RnnCase, remarks, results, score, seeded

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections is not supported")

FORMS = ("dense", "batch_first", "unbatched", "packed")
LAYERS_AND_CELLS = [*product(KINDS, ("batch_first", "packed")), *product(CELLS, ["cell"])]


def layout(tensors):
    return [(t.dtype, t.shape, t.stride()) for t in tensors]


def assert_like_stock(case, order):
    expected = case(*case.inputs)
    gradients = derivative(case.loss, case.inputs, order)
    with Policy() as policy:
        actual = case(*case.inputs)
        assert_near(derivative(case.loss, case.inputs, order), gradients, 1e-11)
    assert_near(actual, expected, 1e-13)
    assert layout(actual) == layout(expected)
    (remark,) = remarks(policy)
    assert remark.endswith("a gradient of any order may be asked for")


@pytest.mark.parametrize("settings", [{}, DEEP, {"num_layers": 3, "bias": False}], ids=str)
@pytest.mark.parametrize(("kind", "form"), list(product(KINDS, FORMS)))
def test_eval_mode_values_layouts_and_gradients(kind, form, settings):
    assert_like_stock(RnnCase(kind, form, settings), 1)


@pytest.mark.parametrize(("kind", "form"), list(product(KINDS, ("batch_first", "packed"))))
def test_training_mode_draws_the_dropout_masks_that_stock_does(kind, form):
    case, in_eval = RnnCase(kind, form, DEEP, training=True), RnnCase(kind, form, DEEP)
    assert_like_stock(case, 2)
    assert not torch.allclose(case(*case.inputs)[0], in_eval(*case.inputs)[0])


@pytest.mark.parametrize(("kind", "bias"), list(product(CELLS, (True, False))))
def test_cells(kind, bias):
    assert_like_stock(RnnCase(kind, "cell", {"bias": bias}), 3)


@pytest.mark.parametrize("kind", ["projected", "gru"])
def test_third_derivatives_match_finite_differences(kind):
    case = RnnCase(kind, "packed", {"bidirectional": True})
    with Policy():
        assert_matches_finite_differences(
            lambda *some: case.loss(*some, *case.inputs[4:]), case.inputs[:4], 3
        )


@pytest.mark.parametrize("batch_first", [False, True])
def test_derivatives_pass_through_packing_and_padding(batch_first):
    layer = seeded(nn.GRU(3, 4, bidirectional=True))

    def loss(x):
        output, state = layer(pack_padded_sequence(x, LENGTHS, batch_first, enforce_sorted=False))
        padded, lengths = pad_packed_sequence(output, batch_first, padding_value=0.5, total_length=6)
        return score([padded, state, lengths.double()])

    x = random_tensor((4, 5, 3) if batch_first else (5, 4, 3), 0).requires_grad_()
    expected = [*derivative(loss, [x], 1), loss(x)]
    with Policy():
        assert_matches_finite_differences(loss, [x], 2)
        assert_near(torch.func.grad_and_value(loss)(x), expected, 1e-12)
        assert_near([torch.func.jacfwd(loss, randomness="same")(x)], expected[:1], 1e-12)


@pytest.mark.parametrize(("kind", "form"), LAYERS_AND_CELLS)
def test_forward_mode_needs_no_tensor_that_requires_grad(kind, form):
    exact, case = RnnCase(kind, form), RnnCase(kind, form, dtype=torch.float32)
    gradients = derivative(exact.loss, exact.inputs, 1)
    expected = sum(g.square().sum() for g in gradients)
    points, tangents = tuple(t.detach() for t in case.inputs), tuple(g.float() for g in gradients)
    with Policy(), torch.no_grad():
        by_transform = torch.func.jvp(case.loss, points, tangents)[1]
        with forward_ad.dual_level():
            by_duals = forward_ad.unpack_dual(case.loss(*map(forward_ad.make_dual, points, tangents))).tangent
    assert_near([by_transform, by_duals], [expected] * 2, 1e-5)


@pytest.mark.parametrize("outer", [torch.func.jacfwd, torch.func.jacrev])
@pytest.mark.parametrize("inner", [torch.func.jacfwd, torch.func.jacrev])
def test_every_nesting_of_forward_and_reverse_mode(outer, inner):
    layer, x = seeded(nn.LSTM(3, 4)), random_tensor((2, 3), 0)

    def loss(x):
        return layer(x)[0].sin().sum()

    expected = torch.autograd.functional.hessian(loss, x)
    with Policy():
        assert_near([outer(inner(loss))(x)], [expected], 1e-12)


@pytest.mark.parametrize(("kind", "form"), LAYERS_AND_CELLS)
def test_vmap_over_one_weight_alone(kind, form):
    case = RnnCase(kind, form)
    *others, last = case.inputs
    weights = torch.stack([last, -last]).detach()
    expected = [case(*others, weight) for weight in weights]
    with Policy():
        actual = torch.func.vmap(lambda weight: case(*others, weight))(weights)
    assert_near(actual, [torch.stack(pair) for pair in zip(*expected, strict=True)], 1e-13)


@pytest.mark.parametrize(("kind", "form"), LAYERS_AND_CELLS)
def test_autocast_gives_the_dtypes_that_stock_does(kind, form):
    exact, case = RnnCase(kind, form), RnnCase(kind, form, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        # oneDNN narrows every result, and has this kernel on some processors only.
        onednn = (kind, form) == ("lstm", "batch_first") and torch.backends.mkldnn.is_available()
        dtypes = [torch.bfloat16] * 3 if onednn else [t.dtype for t in case(*case.inputs)]
        with Policy():
            actual = case(*case.inputs)
    assert [t.dtype for t in actual] == dtypes
    assert_near(actual, exact(*exact.inputs), 0.03)
    assert_near(torch.autograd.grad(score(actual), case.inputs), derivative(exact.loss, exact.inputs, 1), 0.1)


@pytest.mark.parametrize("size", [(1, 2, 3), (3, 0, 3)])
@pytest.mark.parametrize("layer", [nn.RNN, nn.LSTM])
def test_results_can_be_written_to_even_for_one_step_or_no_sequence(layer, size):
    layer, x = seeded(layer(3, 4)), random_tensor(size, 0)

    def loss(*_):
        return score([t.mul_(2) for t in results(layer(x))])

    expected = derivative(loss, list(layer.parameters()), 1)
    with Policy():
        assert_near(derivative(loss, list(layer.parameters()), 1), expected, 1e-13)


@pytest.mark.parametrize("mapped", [False, True])
def test_the_input_is_projected_once_and_a_second_derivative_is_linear_in_the_length(mapped):
    layer = seeded(nn.GRU(3, 4))

    def record(steps):
        layer.zero_grad()
        x = random_tensor((steps, 2, 3), 0).requires_grad_()
        with Policy(), Recorder() as forward:
            output = torch.func.vmap(layer, 1)(x)[0] if mapped else layer(x)[0]
        with Recorder() as backward:
            torch.autograd.grad(output.sin().sum(), x, create_graph=True)[0].square().sum().backward()
        assert sum(name.endswith("mm") for name in forward.names()) == 1 + steps
        # A slice is a view, which costs nothing.
        calls = [call for call in backward.calls if call.name != "slice"]
        return sum(t.numel() for call in calls for t in call.args if isinstance(t, torch.Tensor))

    short, middle, long = map(record, (3, 6, 9))
    assert long - middle == middle - short
