"""Which kernels the derivatives run, and which they do not."""

import pytest
import torch

from maml import Policy
from tests.support.conv_case import EXAMPLES, PLAIN, ROUTES, ConvCase
from tests.support.derivatives import assert_matches_finite_differences, assert_near, derivative
from tests.support.dispatch import Recorder

each_route = pytest.mark.parametrize("route", ROUTES)
each_example = pytest.mark.parametrize("case", EXAMPLES.values(), ids=EXAMPLES)


def cubed(case):
    return lambda *operands: case(*operands).pow(3).mean()


def counts(policy):
    return {row.direction: row.calls for row in policy.report().rows}


@pytest.mark.parametrize("route", ["auto", "cudnn", "contiguous"])
@each_example
def test_no_activation_is_ever_a_filter(route, case):
    with Policy(route) as policy, Recorder() as recorder:
        derivative(cubed(case), case.operands(torch.float32), 3)
    assert set(recorder.filters()) == {case.weight}
    assert len(recorder.convolutions()) == sum(counts(policy).values())


def test_stock_does_use_an_activation_as_a_filter():
    with Policy("stock"), Recorder() as recorder:
        derivative(cubed(PLAIN), PLAIN.operands(), 2)
    assert (6, 2, 9, 8) in recorder.filters()


@each_example
def test_the_native_route_runs_no_convolution_operator(case):
    with Policy("native"), Recorder() as recorder:
        derivative(cubed(case), case.operands(torch.float32), 3)
    assert not recorder.convolutions()
    assert "bmm" in recorder.names()


@pytest.mark.parametrize(
    ("index", "masks"), [(0, [[True, False, False]]), (1, [[False, True, False]]), (2, [])], ids="xwb"
)
@pytest.mark.parametrize("how", ["grad", "backward", "non-leaf"])
def test_only_the_requested_gradient_is_computed(index, masks, how):
    operands = [t * 1 if how == "non-leaf" else t for t in PLAIN.operands()]
    with Policy("cudnn"):
        y = PLAIN(*operands)
    dy = PLAIN.output_gradient(y)
    with Recorder() as recorder:
        if how == "backward":
            y.backward(dy, inputs=[operands[index]])
            gradient = operands[index].grad
        else:
            (gradient,) = torch.autograd.grad(y, operands[index], dy)
    assert [list(call.args[-1]) for call in recorder.convolutions()] == masks
    assert ("sum" in recorder.names()) == (index == 2)
    assert_near([gradient], [PLAIN.results()[1 + index]], 1e-12)


def test_second_order_in_the_input_computes_no_weight_gradient():
    x, w, bias = PLAIN.operands()
    with Policy() as policy:
        derivative(lambda x: cubed(PLAIN)(x, w, bias), [x], 2)
    assert counts(policy) == {"forward": 2, "input_gradient": 2}


def test_a_frozen_layer_does_not_hold_on_to_its_input():
    x, w, _ = PLAIN.operands()
    saved = []
    with Policy(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        PLAIN(x, w.detach())
    assert [t.shape for t in saved] == [w.shape]


@pytest.mark.parametrize("route", ["stock", "auto"])
@pytest.mark.parametrize("trainable", [(0,), (1,), (2, 1)], ids="xwb")
def test_a_constant_gradient_can_be_differentiated_again(route, trainable):
    index = trainable[0]
    operands = [t.requires_grad_(i in trainable) for i, t in enumerate(PLAIN.operands())]
    with Policy(route):
        (gradient,) = torch.autograd.grad(PLAIN(*operands).sum(), operands[index], create_graph=True)
    (second,) = torch.autograd.grad(gradient.mul_(2).pow(2).sum(), operands[index], materialize_grads=True)
    assert not second.any()


@each_route
@each_example
def test_outputs_and_gradients_can_be_changed_in_place(route, case):
    def penalty(*operands):
        y = case(*operands).mul_(0.2).tanh_()
        gradients = torch.autograd.grad(y.sum(), operands, create_graph=True)
        return sum(g.mul_(0.1).add_(1).pow(2).mean() for g in gradients)

    with Policy(route):
        assert_matches_finite_differences(penalty, case.operands(), 1)


@each_route
def test_a_result_made_without_grad_can_join_a_graph_in_place(route):
    case = ConvCase((2, 2, 5), (2, 3, 3), (1,), (0,), (1,), output_padding=(0,))
    with Policy(route), torch.no_grad():
        y = case(*case.operands())
    offset = torch.zeros((), requires_grad=True)
    y += offset
    assert torch.autograd.grad(y.sum(), offset)[0] == y.numel()


def test_changing_an_operand_before_the_backward_pass_is_caught():
    x, w, _ = PLAIN.operands()
    x = x * 1
    with Policy():
        y = PLAIN(x, w)
    x.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@each_route
@each_example
def test_third_order_on_the_meta_device(route, case):
    operands = case.operands(torch.float32, "meta")
    with Policy(route) as policy:
        gradients = derivative(cubed(case), operands, 3)
    assert [(g.shape, g.device) for g in gradients] == [(t.shape, t.device) for t in operands]
    assert len(counts(policy)) == 3


@pytest.mark.cuda
@each_route
@each_example
def test_third_order_on_cuda(route, case):
    with Policy(route) as policy:
        assert_matches_finite_differences(cubed(case), case.operands(device="cuda"), 3)
    assert len(counts(policy)) == 3
