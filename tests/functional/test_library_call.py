"""Neither Ctrl-C nor another thread can leave other tensors in the user's model."""

import gc
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maml
from maml.policy import recomputation
from maml.state import turns
from maml.state.turns import Turn
from tests.support.meta_oracle import regression_tasks, snapshot

PACKAGE = str(Path(maml.__file__).parent)
# Where a model's tensors are swapped, and where the blocks that do so are entered and left.
DELICATE = (
    "edits.py",
    "module_state.py",
    "turns.py",
    "python_state.py",
    "weights.py",
    "library_call.py",
    "batch_norm.py",
    "contextlib.py",
    "head.py",
)


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def network(block=nn.Sequential):
    torch.manual_seed(0)
    return nn.Sequential(
        block(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Tanh()), nn.Flatten(), nn.Linear(8, 2)
    )


SUPPORT, QUERY = regression_tasks((1, 4, 4), tasks=2)
BATCH = SUPPORT[0][0], SUPPORT[1][0]


@cache
def parameters_of(model):
    """Read in a test's first call. Later the model may hold another thread's fast weights."""
    return dict(model.named_parameters())


def adapt_and_backward(model):
    output = maml.adapt(model, F.mse_loss, BATCH, lr=0.1)(BATCH[0])
    return torch.autograd.grad(output.sum(), list(parameters_of(model).values()))


CALLS = {
    "adapt": (lambda: network(Checkpointed), adapt_and_backward),
    "meta_evaluate": (network, lambda model: maml.meta_evaluate(model, F.mse_loss, SUPPORT, QUERY).losses),
    "hvp": (
        network,
        lambda m: maml.hvp(m, F.mse_loss, BATCH, {n: p.detach() for n, p in parameters_of(m).items()}),
    ),
    "maml_pp": (
        lambda: maml.MetaLearner(network(), "maml_pp", test_inner_steps=1),
        lambda learner: learner.evaluate(F.mse_loss, SUPPORT, QUERY).losses,
    ),
    "anil": (
        lambda: maml.MetaLearner(network(), "anil", test_inner_steps=1),
        lambda learner: learner.evaluate(F.mse_loss, SUPPORT, QUERY, batch_norm="support").losses,
    ),
    "predict": (
        lambda: maml.MetaLearner(network(), "meta_sgd"),
        lambda learner: learner.adapt(F.mse_loss, BATCH, batch_norm="support")(BATCH[0]),
    ),
}


def traced(call, interrupt_at=None):
    """The file of each line that runs. As Ctrl-C would, it raises before line number `interrupt_at`."""
    files = []

    def trace(frame, event, argument):
        name = frame.f_code.co_filename
        if event == "line":
            if len(files) == interrupt_at:
                raise KeyboardInterrupt  # That also ends the tracing.
            files.append(name)
        return trace if name.startswith(PACKAGE) or name.endswith(("contextlib.py", "vmap.py")) else None

    gc.disable()  # A finaliser would swallow the interrupt.
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(None)
        gc.enable()
    return files


@pytest.mark.slow
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.filterwarnings("ignore::maml.PolicyWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_an_interrupt_anywhere_leaves_no_trace(name):
    build, call = CALLS[name]

    def strike():
        model, interrupts = build(), 0
        with maml.Policy(deterministic=True) as policy:
            expected, files = call(model), traced(lambda: call(model))
            delicate = [line for line, file in enumerate(files) if file.endswith(DELICATE)]
            rng, before = random.Random(0), snapshot(model)
            lines = {*rng.choices(delicate, k=500), *rng.choices(range(len(files)), k=150)}
            for line in sorted(lines):
                try:
                    traced(lambda: call(model), line)
                except KeyboardInterrupt:
                    interrupts += 1
                assert snapshot(model) == before, line
                assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())
                assert maml.Policy.current() is policy
                assert len(recomputation._scopes.open) == 1
            torch.testing.assert_close(call(model), expected)
        assert interrupts > len(lines) * 2 / 3 > 30
        return model, expected

    # In a thread of its own, so that a failure leaves nothing behind for other tests.
    with ThreadPoolExecutor(1) as pool:
        model, expected = pool.submit(strike).result()
    torch.testing.assert_close(call(model), expected)


@pytest.fixture
def eager_switching():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


@pytest.mark.parametrize("name", CALLS)
def test_threads_that_share_a_model_get_the_answers_of_one(name, eager_switching):
    build, call = CALLS[name]
    model = build()
    before, expected = snapshot(model), call(model)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: call(model), range(9)))
    torch.testing.assert_close(results, [expected] * 9)
    assert snapshot(model) == before


def test_two_learners_on_one_model_take_turns(eager_switching):
    model = network()
    learners = [maml.MetaLearner(model, name, test_inner_steps=1) for name in ("maml", "maml_pp")] * 4

    def losses(learner):
        return learner.evaluate(F.mse_loss, SUPPORT, QUERY).losses

    expected = list(map(losses, learners))
    with ThreadPoolExecutor(2) as pool:
        torch.testing.assert_close(list(pool.map(losses, learners)), expected)


def test_threads_with_their_own_models_do_not_wait():
    both_inside = threading.Barrier(2, timeout=30)

    def loss(output, targets):
        both_inside.wait()
        return F.mse_loss(output, targets)

    with ThreadPoolExecutor(2) as pool:
        adapted = list(pool.map(lambda model: maml.adapt(model, loss, BATCH), [network(), network()]))
    torch.testing.assert_close(adapted[0].params, adapted[1].params)


def test_a_devices_thread_shares_its_callers_turn_and_waits_for_no_other_for_ever(monkeypatch):
    monkeypatch.setattr(turns, "_PATIENCE_SECONDS", 0.01)
    modules = [nn.Tanh()]

    def backward_for(thread):
        with Turn(modules, thread):
            return "ran"

    with Turn(modules), ThreadPoolExecutor(1) as pool:
        assert pool.submit(backward_for, threading.get_ident()).result() == "ran"
        with pytest.raises(maml.UserError, match="another thread is using"):
            pool.submit(backward_for, -1).result()
    assert not turns._queue
