"""Recurrent layers on CUDA, against float64 on the CPU."""

from copy import deepcopy
from functools import partial
from itertools import product

import pytest
import torch

import maml
from maml import Policy
from maml.ops.rnn import calls, comparison
from tests.support.derivatives import assert_near, derivative
from tests.support.dispatch import Recorder
from tests.support.meta_oracle import assert_batched, mse, reference
from tests.support.rnn_case import CELLS, DEEP, KINDS, Reader, RnnCase, reading_tasks, remarks, score, seeded

pytestmark = pytest.mark.cuda

CASES = [*product(KINDS, ("batch_first", "packed")), *product(CELLS, ["cell"])]


def pair(kind, form, dtype=torch.float32):
    settings = {} if form == "cell" else DEEP
    return RnnCase(kind, form, settings), RnnCase(kind, form, settings, dtype=dtype, device="cuda")


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 1e-2)])
@pytest.mark.parametrize(("kind", "form"), CASES)
def test_eval_mode_derivatives_to_third_order(kind, form, dtype, tolerance):
    exact, case = pair(kind, form, dtype)
    for order in (1, 2, 3):
        with Policy():
            actual = derivative(case.loss, case.inputs, order)
        assert_near(actual, derivative(exact.loss, exact.inputs, order), tolerance)


@pytest.mark.parametrize(("kind", "form"), CASES)
def test_forward_mode(kind, form):
    exact, case = pair(kind, form, torch.float64)
    gradients = derivative(exact.loss, exact.inputs, 1)
    with Policy():
        slope = torch.func.jvp(case.loss, tuple(case.inputs), tuple(g.cuda() for g in gradients))[1]
    assert_near([slope], [sum(g.square().sum() for g in gradients)], 1e-10)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "form"), list(product(KINDS, ("batch_first", "packed"))))
def test_cudnn_is_kept_without_gradients(kind, form):
    _, case = pair(kind, form, torch.float64)
    with Policy() as policy:
        looped = torch.func.vjp(case, *case.inputs)[0]
        with torch.no_grad(), Recorder() as recorder:
            kept = case(*case.inputs)
    assert "_cudnn_rnn" in recorder.names()
    assert "kept cuDNN's RNN: no gradient can be asked for" in remarks(policy)
    assert_near(looped, kept, 1e-10)
    assert looped[0].stride() == kept[0].stride()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "form"), CASES)
def test_autocast_gives_the_dtypes_that_stock_does(kind, form):
    exact, case = pair(kind, form)
    with torch.autocast("cuda", torch.float16):
        stock = case(*case.inputs)
        with Policy():
            actual = case(*case.inputs)
    assert [t.dtype for t in actual] == [t.dtype for t in stock]
    assert_near(actual, exact(*exact.inputs), 0.02)
    assert_near(torch.autograd.grad(score(actual), case.inputs), derivative(exact.loss, exact.inputs, 1), 0.1)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error:RNN module weights are not part", "error::maml.PolicyWarning")
@pytest.mark.parametrize("fast", [False, True])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-10), (torch.float32, 5e-3)])
@pytest.mark.parametrize(("kind", "form"), list(product(KINDS, ("batch_first", "packed"))))
def test_cudnn_gives_first_derivatives_in_eval_mode(kind, form, dtype, tolerance, fast):
    exact, case = pair(kind, form, dtype)
    inputs = [t.clone() for t in case.inputs] if fast else case.inputs
    expected = derivative(exact.loss, exact.inputs, 1)
    with Policy() as policy:
        loss = case.loss(*inputs)
        for options in ({"create_graph": True}, {"retain_graph": True}, {}):
            with Recorder() as recorder:
                actual = torch.autograd.grad(loss, inputs, **options)
            assert "_cudnn_rnn_backward" in recorder.names()
            assert_near(actual, expected, tolerance)
    assert remarks(policy) == ["kept cuDNN's RNN: for the first derivative too"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", KINDS)
def test_cudnn_computes_in_autocasts_dtype(kind, dtype):
    exact, case = pair(kind, "batch_first")
    with Policy() as policy, torch.autocast("cuda", dtype):
        actual = case(*case.inputs)
    assert {t.dtype for t in actual} == {dtype}
    assert remarks(policy) == ["kept cuDNN's RNN: for the first derivative too"]
    assert_near(torch.autograd.grad(score(actual), case.inputs), derivative(exact.loss, exact.inputs, 1), 0.2)


@pytest.mark.parametrize("real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_exact_call_gives_the_kernel_no_tf32_in_either_direction(real, monkeypatch):
    """Unless `real`, the loop stands in for cuDNN, which a simulated device lacks."""
    seen, kernel, flags = [], calls.run_kernel, torch.backends.cudnn.rnn

    def watched(layer, sizes, in_one_block, *operands):
        seen.append(flags.fp32_precision)
        run = partial(kernel, layer, sizes, in_one_block) if real else partial(calls.loop_again, layer, sizes)
        results = run(*operands)
        results[0].register_hook(lambda _: seen.append(flags.fp32_precision))
        return results

    monkeypatch.setattr(comparison, "_faults", {})
    for home in (calls, comparison):
        monkeypatch.setattr(home, "run_kernel", watched)
    model = seeded(Reader("gru"), torch.float32, "cuda")
    x, y = (t[0] for t in reading_tasks(torch.float32, "cuda")[0])
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=True), Policy():
        model(x)
        seen.clear()
        model(x).sum().backward()
        maml.adapt(model, mse, (x, y), steps=1, lr=0.1, first_order=True)
        assert flags.fp32_precision == "tf32"
    assert seen == ["tf32", "tf32", "ieee", "ieee"]


@pytest.mark.parametrize("gradients", [False, True])
def test_the_report_names_a_kernel_that_fails_on_first_use(gradients, monkeypatch):
    def fail(*_):
        raise RuntimeError("cuDNN error: CUDNN_STATUS_NOT_INITIALIZED")

    monkeypatch.setattr(comparison, "_faults", {})
    monkeypatch.setattr(comparison, "run_kernel", fail)
    exact, case = pair("gru", "packed", torch.float64)
    with Policy() as policy, torch.inference_mode(not gradients):
        actual = case(*(t.clone() for t in case.inputs))
    assert_near(actual, exact(*exact.inputs), 1e-10)
    assert remarks(policy) == ["time loop: cuDNN's RNN failed (cuDNN error: CUDNN_STATUS_NOT_INITIALIZED)"]


def test_dropout_masks_do_not_depend_on_grad_mode():
    case = RnnCase("lstm", "dense", DEEP, training=True, device="cuda")
    with Policy():
        with_gradients = case(*case.inputs)
        with torch.no_grad():
            assert_near(case(*case.inputs), with_gradients, 1e-12)
        case.module.eval()
        assert not torch.allclose(case(*case.inputs)[0], with_gradients[0])


@pytest.mark.filterwarnings("error:RNN module weights are not part")
@pytest.mark.parametrize("kind", KINDS)
def test_meta_training_is_batched_and_moves_no_weight(kind):
    exact = seeded(Reader(kind, **DEEP)).eval()
    exact.rnn.weight_ih_l0.requires_grad_(False)
    model, (support, query) = deepcopy(exact).cuda(), reading_tasks(device="cuda")
    addresses = [p.data_ptr() for p in model.parameters()]
    losses, outputs = reference(exact, mse, *reading_tasks(), steps=2, lr=0.1)
    losses.mean().backward()
    with Policy() as policy:
        maml.meta_backward(model, mse, support, query, steps=2, lr=0.1)
        fast = maml.adapt(model, mse, (support[0][0], support[1][0]), steps=2, lr=0.1)
        with torch.no_grad():
            assert_near([fast(query[0][0])], outputs[:1], 1e-10)
    assert_batched(policy)
    assert_near(*([p.grad for p in m.parameters() if p.requires_grad] for m in (model, exact)), 1e-10)
    assert [p.data_ptr() for p in model.parameters()] == addresses


@pytest.mark.parametrize("kind", KINDS)
def test_hessian_vector_product_in_eval_mode(kind):
    exact = seeded(Reader(kind, **DEEP)).eval()
    model, (x, y) = deepcopy(exact).cuda(), (t[0] for t in reading_tasks()[0])
    weights = list(exact.parameters())
    gradients = torch.autograd.grad(mse(exact(x), y), weights, create_graph=True)
    expected = torch.autograd.grad(gradients, weights, [w.detach() for w in weights])
    actual = maml.hvp(model, mse, (x.cuda(), y.cuda()), dict(model.named_parameters()))
    assert_near(list(actual.values()), expected, 1e-10)
