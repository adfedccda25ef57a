"""A replay has the eager call's results and effects."""

import collections
import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from tests.support.meta_oracle import FOR_REGRESSION
from tests.support.replays import assert_like_eager, recordings, replays


def randn(*size):
    return torch.randn(size, dtype=torch.float64)


def tasks(count=3):
    return [(randn(count, 4, 2), randn(count, 4, 1)) for _ in range(2)]


def network(*middle):
    return nn.Sequential(nn.Linear(2, 5), *middle, nn.Tanh(), nn.Linear(5, 1)).double()


def descend(module):
    with torch.no_grad():
        for parameter in module.parameters():
            parameter -= 0.05 * parameter.grad


@pytest.mark.parametrize("clearing", ["outside", "inside", "to zero", "never", "every other call"])
def test_a_meta_gradient_with_dropout_and_running_statistics(clearing):
    def scenario(wrap):
        model = network(nn.BatchNorm1d(5), nn.Dropout())

        @wrap
        def step(support, query):
            if clearing == "inside":
                model.zero_grad()
            return maml.meta_backward(model, F.mse_loss, support, query, steps=2, lr=0.1, update_buffers=True)

        def call(index):
            if clearing in ("outside", "to zero") or (clearing == "every other call" and index % 2):
                model.zero_grad(set_to_none=clearing != "to zero")
            result = step(*tasks())
            descend(model)
            return result

        return model, call

    assert replays(assert_like_eager(scenario, calls=8)) >= 4


@pytest.mark.slow
@pytest.mark.parametrize("explicit", [False, True])
@pytest.mark.parametrize("name", FOR_REGRESSION)
def test_a_learner_counts_its_steps_and_anneals(name, explicit):
    def scenario(wrap):
        annealed = {"first_order_until": 3, "multi_step_until": 7} if name == "maml_pp" else {}
        learner = maml.MetaLearner(network(nn.BatchNorm1d(5)), name, inner_lr=0.1, inner_steps=2, **annealed)
        step = wrap(lambda data, number: learner.backward(F.mse_loss, *data, step=number).loss)

        def call(index):
            learner.zero_grad()
            return step(tasks(), torch.tensor(index + 1) if explicit else None), learner.get_extra_state()

        return learner, call

    assert replays(assert_like_eager(scenario, calls=11 if name == "maml_pp" else 5)) >= 2


def residual(model, x):
    x.requires_grad_()
    (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
    (bend,) = torch.autograd.grad(slope[:, 0].sum(), x, create_graph=True)
    loss = (bend[:, 0] + slope[:, 1]).square().mean() + model(x).square().mean()
    loss.backward()
    return loss


def test_plain_code_that_marks_its_argument_and_returns_a_spent_loss():
    def scenario(wrap):
        model, step = network(), wrap(residual)
        return model, lambda index: (step(model, x := randn(6, 2)), x.grad, x.requires_grad)

    assert replays(assert_like_eager(scenario)) == 3


@pytest.mark.parametrize(
    "optimizer",
    [lambda p: torch.optim.SGD(p, 0.1, momentum=0.9), lambda p: torch.optim.AdamW(p, 0.1, fused=True)],
)
def test_an_optimizer_inside_follows_its_scheduler(optimizer):
    def scenario(wrap):
        model = network()
        descent = optimizer(model.parameters())
        schedule = torch.optim.lr_scheduler.StepLR(descent, 6)

        @wrap
        def step(x):
            descent.zero_grad()
            residual(model, x)
            descent.step()

        return model, lambda index: (step(randn(6, 2)), schedule.step())

    assert replays(assert_like_eager(scenario, calls=12)) >= 5


class Drifting(nn.Module):
    """It replaces its buffer, where batch norm writes into its own."""

    def __init__(self):
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(5))

    def forward(self, x):
        self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        return x - self.mean


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "layer",
    [
        Drifting,
        lambda: nn.utils.spectral_norm(nn.Linear(5, 5)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)),
        lambda: nn.utils.weight_norm(nn.Linear(5, 5)),
        lambda: nn.BatchNorm1d(5).eval(),
        lambda: nn.LayerNorm(5),
        nn.RReLU,
    ],
)
def test_layers_with_state(layer):
    def scenario(wrap):
        model, step = network(layer()), wrap(residual)
        return model, lambda index: (step(model, randn(6, 2)), descend(model))

    assert replays(assert_like_eager(scenario)) >= 2


@pytest.mark.parametrize("own_generator", [False, True])
def test_a_penalty_on_samples_that_have_a_graph(own_generator):
    def scenario(wrap):
        critic, generator = network(), torch.Generator().manual_seed(1) if own_generator else None
        step = wrap(lambda *pair: maml.gradient_penalty(critic, *pair, generator=generator).backward())
        return critic, lambda index: step(randn(6, 2), randn(6, 2).requires_grad_().sin())

    assert replays(assert_like_eager(scenario)) == 3


def test_a_shortcut_that_closes_is_noticed_and_leaves_no_trace():
    """The squared norm takes a shortcut while no row is zero, and would lose that row's curvature."""

    def scenario(wrap):
        counts = nn.Module()
        counts.total = nn.Buffer(randn(2))

        @wrap
        def curvature(x):
            counts.total += randn(2)
            x = x.detach().requires_grad_()
            (slope,) = torch.autograd.grad((x.norm(dim=1) ** 2).sum(), x, create_graph=True)
            return torch.autograd.grad(slope.sum(), x)[0]

        def call(index):
            result = curvature(randn(3, 2) * torch.tensor([[1], [index not in (3, 6)], [1]]))
            torch.testing.assert_close(result, torch.full_like(result, 2))
            return result

        return counts, call

    policy = assert_like_eager(scenario, calls=9)
    assert (recordings(policy), replays(policy)) == (2, 5)


@dataclasses.dataclass(frozen=True)
class Pair:
    first: torch.Tensor
    second: object


Named = collections.namedtuple("Named", "value label")


def test_arguments_and_results_of_any_structure():
    def function(pair, *, scales):
        return Named({"top": pair.first.max(0), "pair": Pair(pair.first * scales["a"][0], None)}, 3)

    compiled = maml.compile(function)
    with maml.Policy() as policy:
        for _ in range(4):
            x, scale = randn(3), randn()
            result = compiled(Pair(x, "text"), scales={"a": [scale]})
            assert (type(result), result.label, result.value["pair"].second) == (Named, 3, None)
            assert result.value["top"].indices == x.argmax()
            assert torch.equal(result.value["pair"].first, x * scale)
    assert replays(policy) == 2


def test_writes_to_arguments_views_literals_and_variables():
    def scenario(wrap):
        model, total = network(), randn(2)

        @wrap
        def step(x):
            nonlocal total
            x[1:].mul_(2)
            own = torch.tensor([1.0, 2.0]).add_(x[0])
            total = total + own
            return own.unsqueeze_(0), x[1:].T, model[0].weight.detach()

        def call(index):
            rows = randn(9, 2)
            *results, weight = step(rows[index : index + 3])
            assert not weight.requires_grad
            return results, rows, total

        return model, call

    assert replays(assert_like_eager(scenario)) == 4


def test_autograd_learns_of_a_replays_writes():
    weight = torch.ones(2, requires_grad=True)
    double = maml.compile(lambda: weight.detach().mul_(2).sum())
    with maml.Policy() as policy:
        for _ in range(3):
            loss = weight.square().sum()
            double()
            with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                loss.backward()
    assert replays(policy) == 1


def test_a_method_and_a_compiled_function_within_it():
    def scenario(wrap):
        class Trainer:
            def __init__(self):
                self.model, self.history, self.inner = network(), [], wrap(residual)

            @wrap
            def step(self, x):
                return 2 * self.inner(self.model, x).detach()

        trainer = Trainer()
        return (
            trainer.model,
            lambda index: trainer.history.append(trainer.step(randn(6, 2))) or [*trainer.history],
        )

    assert replays(assert_like_eager(scenario)) == 3


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
def test_under_the_callers_mode(mode):
    def scenario(wrap):
        model = network().float()
        step = wrap(lambda *sets: maml.meta_backward(model, F.mse_loss, *sets).loss)

        def call(index):
            model.zero_grad()
            with mode():
                loss = step(*[(x.float(), y.float()) for x, y in tasks()])
            descend(model)
            return loss

        return model, call

    assert replays(assert_like_eager(scenario, tolerance=1e-5)) == 4


def test_a_hessian_vector_product():
    def scenario(wrap):
        model = network()
        product = wrap(lambda batch, vector: maml.hvp(model, F.mse_loss, batch, vector))
        vectors = lambda: {name: torch.randn_like(p) for name, p in model.named_parameters()}  # noqa: E731
        return model, lambda index: product((randn(4, 2), randn(4, 1)), vectors())

    assert replays(assert_like_eager(scenario)) == 4


def test_convolutions_are_measured_while_recording_and_counted_in_replays():
    model = nn.Conv2d(2, 3, 3)
    step = maml.compile(lambda x: model(x).square().sum().backward())
    with maml.Policy() as policy:
        for _ in range(5):
            model.zero_grad()
            step(torch.randn(2, 2, 5, 5))
    rows = [row for row in policy.report().rows if row.direction == "forward"]
    assert replays(policy) == 3
    assert sum(row.calls for row in rows if row.reason.startswith("measured")) == 5
