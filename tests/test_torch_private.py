"""Each private call does what we rely on, and its fallback keeps the results right."""

import copy
import sys
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

import maml
from maml import Policy, torch_private
from tests.support.conv_case import PLAIN, random_tensor
from tests.support.derivatives import assert_near, derivative

GEOMETRY = ((1, 1), (0, 0), (1, 1), False, (0, 0), 1)


@pytest.fixture
def lose_private_calls(monkeypatch, fresh_self_tests):
    def forget_answers():
        fresh_self_tests()
        for name, module in list(sys.modules.items()):
            if name.startswith(("maml.ops.conv", "maml.kernels.vendor")):  # They cache what PyTorch said.
                for cached in filter(lambda value: hasattr(value, "cache_clear"), vars(module).values()):
                    cached.cache_clear()

    def lose():
        for part in ("checkpoints", "convolution", "graph", "modes", "tracing", "transforms"):
            monkeypatch.setattr(getattr(torch_private, part), "_C", SimpleNamespace())
        forget_answers()

    yield lose
    forget_answers()


def test_every_private_call_passes_its_self_test_and_leaves_no_trace(fresh_self_tests):
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.device("meta"), torch.autocast("cpu"):
        assert torch_private.failed_self_tests() == []
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "behaviour", "self_test"),
    [
        ("_will_engine_execute_node", lambda node: False, "knows_requests"),
        ("_are_functorch_transforms_active", lambda: False, "sees_transforms"),
        ("_is_fwd_grad_enabled", lambda: True, "sees_forward_passes"),
    ],
)
def test_a_call_that_keeps_its_name_and_changes_its_meaning_is_not_used(
    monkeypatch, fresh_self_tests, name, behaviour, self_test
):
    def run():
        with Policy("native"):
            return derivative(lambda *t: PLAIN(*t).sin().sum(), PLAIN.operands(), 2)

    expected, changed = run(), SimpleNamespace(**vars(torch._C) | {name: behaviour})
    for part in (torch_private.checkpoints, torch_private.graph, torch_private.transforms):
        monkeypatch.setattr(part, "_C", changed)
    fresh_self_tests()
    assert torch_private.failed_self_tests()[-1:] == [self_test]
    assert_near(run(), expected, 1e-12)


def adapted_through(run_block):
    torch.manual_seed(0)
    objective = maml.Objective(lambda model, x: run_block(model, x).sin().sum())
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    return maml.adapt(model, objective, torch.ones(2), steps=2).params


def test_checkpoints_are_recognised_whatever_their_hooks_are_called(monkeypatch, fresh_self_tests):
    hook = torch.utils.checkpoint._checkpoint_hook

    class Renamed(hook):
        def __init__(self, frame):
            super().__init__(frame)
            self.pack_hook.__qualname__ = self.pack_hook.__name__ = "other"

    monkeypatch.setattr(torch.utils.checkpoint, "_checkpoint_hook", Renamed)
    expected = adapted_through(lambda model, x: model(x))
    torch.testing.assert_close(adapted_through(partial(checkpoint, use_reentrant=False)), expected)


def test_checkpoints_that_cannot_be_followed_are_refused(monkeypatch, fresh_self_tests):
    hook = torch.utils.checkpoint._checkpoint_hook

    class Opaque(hook):
        def __init__(self, frame):
            super().__init__(frame)
            self.pack_hook = partial(self.pack_hook)

    monkeypatch.setattr(torch.utils.checkpoint, "_checkpoint_hook", Opaque)
    with pytest.raises(maml.UserError, match="cannot give fast weights to an activation checkpoint"):
        adapted_through(partial(checkpoint, use_reentrant=False))
    with Policy(), pytest.warns(maml.PolicyWarning, match="recomputes its block outside the policy"):
        checkpoint(torch.sin, torch.ones(1, requires_grad=True), use_reentrant=False)


def test_gradient_requested():
    a, b = (torch.ones(1, requires_grad=True) for _ in range(2))
    product, answers = a * b, []
    nodes = [node for node, _ in product.grad_fn.next_functions]
    product.register_hook(lambda _: answers.extend(map(torch_private.gradient_requested, nodes)))
    torch.autograd.grad(product, a)
    assert answers == [True, False]
    assert torch_private.gradient_requested(nodes[1])  # Outside the engine.


def test_conv_backend(lose_private_calls):
    x, w, _ = PLAIN.operands()
    assert torch_private.conv_backend(x, w, *GEOMETRY) == "Slow2d"
    assert torch_private.conv_backend(x[:, :1], w, *GEOMETRY) is None
    lose_private_calls()
    with Policy() as policy:
        PLAIN(x, w)
    assert policy.report().rows[0].kernel == "ATen's choice"


def test_conv_keeps_channels_last(lose_private_calls):
    x, w, _ = PLAIN.operands()
    assert torch_private.conv_keeps_channels_last(x.to(memory_format=torch.channels_last), w, *GEOMETRY)
    assert not torch_private.conv_keeps_channels_last(x, w, *GEOMETRY)
    lose_private_calls()
    assert torch_private.conv_keeps_channels_last(x, w, *GEOMETRY)


def test_transforms_active(lose_private_calls):
    assert not torch_private.transforms_active()
    assert torch.vmap(lambda x: x * torch_private.transforms_active())(torch.ones(1)) == 1
    lose_private_calls()
    assert torch_private.transforms_active()


def test_is_view():
    whole = torch.ones(2)
    assert torch_private.is_view(whole[:1])
    assert not torch_private.is_view(whole)


def test_forward_mode_active(monkeypatch, fresh_self_tests):
    assert not torch_private.forward_mode_active()
    with forward_ad.dual_level():
        assert torch_private.forward_mode_active()
    monkeypatch.delattr(forward_ad, "_current_level")
    fresh_self_tests()
    assert torch_private.forward_mode_active()


def test_innermost_function_mode(lose_private_calls):
    assert torch_private.innermost_function_mode() is None
    with TorchFunctionMode(), TorchFunctionMode() as inner:
        assert torch_private.innermost_function_mode() is inner
        lose_private_calls()
        assert torch_private.innermost_function_mode() is None


def test_version():
    tensor = torch.ones(2)
    before = torch_private.version(tensor)
    tensor[:1].add_(1)
    assert torch_private.version(tensor) == before + 1


def test_untracked_view(monkeypatch, fresh_self_tests):
    tensor = torch.ones(6, requires_grad=True) * 2
    view = torch_private.untracked_view(tensor, (2, 3))
    assert (view.shape, view.data_ptr(), view._base) == ((2, 3), tensor.data_ptr(), None)
    monkeypatch.setattr(torch.ops.aten, "_unsafe_view", None)
    fresh_self_tests()
    assert torch_private.untracked_view(tensor, (2, 3))._base is tensor


def test_reaching_through_vmap():
    whole, constant = torch.arange(6.0).view(2, 3), torch.ones(1)

    def function(column):
        level = torch_private.vmap_level()
        tensor, axis = torch_private.unwrap_batched(column, level)
        assert torch_private.unwrap_batched(constant, level)[1] is None
        with pytest.raises(KeyError), torch_private.outside_transform():
            raise KeyError
        with torch_private.outside_transform():
            assert torch_private.vmap_level() is None
            across_slices = tensor.cumsum(axis)
        return torch_private.wrap_batched(across_slices, axis, level)

    assert torch.equal(torch.vmap(function, 1, 1)(whole), whole.cumsum(1))
    assert torch_private.vmap_level() is None


def test_derivatives_stay_right_without_any_private_call(lose_private_calls):
    def run():
        layer = nn.BatchNorm2d(6).double()
        with Policy("native") as outer, Policy("cudnn"):
            result = derivative(lambda *t: layer(PLAIN(*t)).sin().sum(), PLAIN.operands(), 3)
        assert not outer.report().rows
        return (*result, *layer.buffers())

    expected = run()
    lose_private_calls()
    assert_near(run(), expected, 1e-9)


def test_tasks_run_one_at_a_time_without_the_private_vmap_calls(lose_private_calls):
    model = nn.Conv1d(2, 2, 1).double()
    support, query = ([random_tensor((3, 4, 2, 5), seed + i) for i in range(2)] for seed in (0, 2))

    def gradients():
        model.zero_grad()
        with Policy():
            maml.meta_backward(model, nn.MSELoss(), tuple(support), tuple(query), steps=2, lr=0.1)
        return [p.grad for p in model.parameters()]

    expected = gradients()
    lose_private_calls()
    with pytest.warns(maml.PolicyWarning):
        assert_near(gradients(), expected, 1e-12)


def test_the_older_vmap(lose_private_calls):
    x, seen = torch.ones(2, requires_grad=True), []

    def look(gradient):
        level = torch_private.old_vmap_level(gradient)
        whole = torch_private.unwrap_old_batched(gradient, level)
        seen.append((level, whole.shape, torch_private.transforms_active()))
        return torch_private.wrap_old_batched(whole.T * 3, 1, level)

    y = x.clone()
    y.register_hook(look)
    (gradient,) = torch.autograd.grad(y, x, torch.ones(5, 2), is_grads_batched=True)
    assert seen == [(1, (5, 2), True)]
    assert gradient.tolist() == [[3, 3]] * 5
    assert torch_private.old_vmap_level(x) == 0
    lose_private_calls()
    assert torch_private.old_vmap_level(x) == 0


@pytest.mark.parametrize("reentrant", [False, True])
def test_running_checkpoints(reentrant):
    def look(x):
        counts = len(torch_private.checkpoint_frames()), len(torch_private.reentrant_checkpoints())
        seen.append((torch_private.maybe_checkpointing(), *counts))
        return x.sin()

    seen, run = [], partial(checkpoint, use_reentrant=reentrant)
    look(run(lambda x: look(checkpoint(look, x, use_reentrant=False)), torch.ones(1, requires_grad=True)))
    assert seen == ([(True, 0, 1)] * 2 if reentrant else [(True, 2, 0), (True, 1, 0)]) + [(False, 0, 0)]


def test_fast_weights_refuse_a_checkpoint_that_they_cannot_see(lose_private_calls):
    objective = maml.Objective(lambda model, x: checkpoint(model, x, use_reentrant=False).sum())
    lose_private_calls()
    with pytest.raises(RuntimeError, match="cannot follow activation checkpointing"):
        maml.adapt(nn.Linear(1, 1), objective, torch.ones(1))


def test_unintercepted_calls_pass_a_mode_by(lose_private_calls):
    seen = []

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **(kwargs or {}))

    with Watching():
        with torch_private.unintercepted():
            torch.ones(1)
        lose_private_calls()
        with torch_private.unintercepted():
            torch.zeros(1)
    assert seen == [torch.zeros]


def test_without_a_recording_mode_a_compiled_function_runs_eagerly(lose_private_calls):
    lose_private_calls()
    with pytest.warns(maml.PolicyWarning, match="cannot be recorded with PyTorch"):
        assert [maml.compile(torch.neg)(torch.tensor(2)).item() for _ in range(3)] == [-2] * 3


def test_unwinding_ends_only_the_transforms_that_began_later():
    def function(x):
        unwind = torch_private.stack_unwinder()
        torch._C._functorch._grad_increment_nesting()
        torch._C._functorch._vmap_increment_nesting(2, "error")
        assert torch_private.inside_transform("Grad", "Jvp")
        unwind()
        assert torch_private.transform_kinds() == ["Vmap"]
        assert not torch_private.inside_transform("Grad", "Jvp")
        return x + 1

    assert torch.vmap(function)(torch.zeros(2)).tolist() == [1, 1]


def test_fsdp_is_left_to_swap_its_own_weights():
    from torch.distributed.fsdp._dynamo_utils import _annotate_modules_for_dynamo

    model = nn.Sequential(nn.Linear(1, 1))
    plain = copy.deepcopy(model)
    _annotate_modules_for_dynamo(model, set(), use_orig_params=True)
    assert torch_private.is_sharded(model[0])
    assert not torch_private.is_sharded(plain[0])
