"""The shortcuts that save an eager call's host time are taken, and change no result."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml import torch_private
from maml.ops.norm import selections
from tests.support.meta_oracle import Wired, check_meta_backward

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)]


def network(device, norm=nn.BatchNorm2d, rectifier=nn.ReLU):
    layers = [layer for n in (1, 3) for layer in (nn.Conv2d(n, 3, 3), norm(3), rectifier())]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(12, 3)).to(device)


def tasks(device, images=4):
    return [
        (torch.randn(3, images, 1, 6, 6).to(device), torch.randint(3, (3, images)).to(device))
        for _ in range(2)
    ]


def suggestions(step, calls):
    with maml.Policy("cudnn") as policy:
        for call in range(calls):
            step(call)
    return str(policy.report()).count("Wrap the step in maml.compile")


@pytest.mark.parametrize("device", DEVICES)
def test_shapes_that_keep_coming_to_a_gpu_get_a_suggestion_to_compile(device):
    model, sets = nn.Sequential(nn.Flatten(), nn.Linear(36, 3)).to(device), tasks(device)

    def step(_):
        maml.meta_backward(model, F.cross_entropy, *sets)

    assert suggestions(step, 3) == 0
    assert suggestions(step, 10) == (device == "cuda")


@pytest.mark.cuda
@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
def test_changing_shapes_and_compiled_steps_get_no_suggestion():
    model, sets = nn.Sequential(nn.Flatten(), nn.Linear(36, 3)).cuda(), tasks("cuda")
    assert not suggestions(lambda n: maml.meta_backward(model, F.cross_entropy, *tasks("cuda", n + 1)), 12)
    losses = []

    @maml.compile
    def refused():
        losses.append(maml.meta_backward(model, F.cross_entropy, *sets).loss.item())

    assert not suggestions(lambda _: refused(), 12)
    assert len(losses) == 12


@pytest.mark.cuda
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.Identity])
@pytest.mark.parametrize("rectifier", [nn.ReLU, nn.LeakyReLU])
@pytest.mark.parametrize("is_small", [True, False])
def test_a_gpu_takes_the_stock_rectifier_for_small_tensors(norm, rectifier, is_small, monkeypatch):
    calls, apply = [], selections.Rectifier.apply
    monkeypatch.setattr(selections.Rectifier, "apply", lambda *args: calls.append(1) or apply(*args))
    if not is_small:
        monkeypatch.setattr(selections, "_FEW_ELEMENTS", 0)
    with maml.Policy("cudnn"):
        check_meta_backward(network("cuda", norm, rectifier), F.cross_entropy, *tasks("cuda"), steps=2)
    assert bool(calls) != is_small


@pytest.mark.parametrize("device", DEVICES)
def test_backward_passes_stay_on_the_callers_thread_and_the_setting_comes_back(device):
    model, threads = network(device), set()
    model[0].weight.register_hook(lambda _: threads.add(threading.get_ident()))
    maml.meta_backward(model, F.cross_entropy, *tasks(device))
    assert threads == {threading.get_ident()}
    assert torch.autograd.is_multithreading_enabled()


def test_the_librarys_gradients_skip_the_checks_of_autograd_grad(monkeypatch):
    model, (support, query) = network("cpu"), tasks("cpu")
    vector = {name: torch.ones_like(p) for name, p in model.named_parameters()}

    def results():
        model.zero_grad()
        maml.meta_backward(model, F.cross_entropy, support, query, steps=2)
        product = maml.hvp(model, F.cross_entropy, (support[0][0], support[1][0]), vector)
        return [p.grad for p in model.parameters()], product

    with maml.Policy("cudnn"):
        with monkeypatch.context() as patch:
            patch.setattr(torch_private.engine, "is_eager", lambda: False)
            expected = results()
        monkeypatch.setattr(torch.autograd, "grad", None)
        monkeypatch.setattr(torch.autograd, "backward", None)
        torch.testing.assert_close(results(), expected, rtol=0, atol=0)


def test_a_complex_support_loss_is_refused():
    with pytest.raises(maml.UserError, match="real number"):
        maml.adapt(nn.Linear(1, 1), lambda y, _: (1j * y).sum(), (torch.ones(1), None))


class Renaming(nn.Sequential):
    def named_parameters(self, *args, **kwargs):
        return [(name.upper(), p) for name, p in super().named_parameters(*args, **kwargs)]


class Hiding(nn.Linear):
    def named_modules(self, *args, **kwargs):
        return iter(())


@pytest.mark.parametrize("kind", [nn.Sequential, Renaming])
@pytest.mark.parametrize("last", [nn.Linear, Hiding])
def test_weights_go_by_the_names_that_the_model_gives_them(kind, last):
    shared, tied = nn.Sequential(nn.Linear(2, 2, bias=False), nn.BatchNorm1d(2)), nn.Linear(2, 2)
    tied.weight = shared[0].weight
    model = kind(Wired(lambda m, x: m.inner(x), inner=shared), shared, tied, last(2, 2))
    tied.add_module("absent", None)
    fast = maml.adapt(model, F.mse_loss, (torch.randn(3, 2), torch.randn(3, 2)))
    assert list(fast.params) == list(dict(model.named_parameters()))
    assert list(fast.buffers) == list(dict(model.named_buffers()))
