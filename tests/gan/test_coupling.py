import warnings
from collections import OrderedDict

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import maml

pytestmark = pytest.mark.filterwarnings("error::maml.PolicyWarning")
X = torch.randn(4, 2, 5, 5, generator=torch.Generator().manual_seed(0))


def critic_with(norm):
    body = nn.Sequential(OrderedDict(conv=nn.Conv2d(2, 3, 3), norm=norm, tanh=nn.Tanh()))
    return nn.Sequential(OrderedDict(body=body, head=nn.Conv2d(3, 1, 3)))


WRAPPERS = {
    "module": lambda critic: critic,
    "lambda": lambda critic: lambda x: 2 * critic(x),
    "method": lambda critic: critic.forward,
    "adapted": lambda critic: maml.adapt(critic, F.mse_loss, (X, torch.ones(4, 1, 1, 1))),
    "checkpoint": lambda critic: lambda x: checkpoint(critic, x, use_reentrant=False),
}


@pytest.mark.parametrize("route", ["auto", "stock"])
@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_the_layer_is_named_at_the_callers_line(wrap, route):
    critic = wrap(critic_with(nn.BatchNorm2d(3)))
    with (
        maml.Policy(route),
        pytest.warns(maml.PolicyWarning, match=r"in 'body.norm' \(BatchNorm2d\), so") as caught,
    ):
        maml.gradient_penalty(critic, X, X).backward()
    assert [warning.filename for warning in caught] == [__file__]


def test_names_start_at_the_critic_even_if_a_module_takes_the_penalty():
    class Trainer(nn.Sequential):
        def forward(self, x):
            return maml.gradient_penalty(self[0], x, kind="r1")

    critic = nn.Sequential(nn.BatchNorm2d(2), nn.Tanh(), nn.SyncBatchNorm(2))
    with pytest.warns(maml.PolicyWarning, match=r"in '0' \(BatchNorm2d\), '2' \(SyncBatchNorm\)"):
        Trainer(critic)(X)


@pytest.mark.parametrize(
    ("critic", "name"),
    [
        (critic_with(nn.BatchNorm2d(3, track_running_stats=False)).eval(), "body.norm"),
        (nn.BatchNorm2d(2), "in BatchNorm2d,"),
        (lambda x: F.batch_norm(x, None, None, training=True), "a call of batch_norm"),
        (
            lambda x: torch.batch_norm(x, None, None, None, None, True, 0.1, 1e-5, True),
            "a call of batch_norm",
        ),
    ],
)
def test_any_batch_statistics_count(critic, name):
    with pytest.warns(maml.PolicyWarning, match=name):
        maml.gradient_penalty(critic, X, X)


@pytest.mark.parametrize("route", ["auto", "stock"])
def test_samples_that_stay_apart_get_no_warning(route):
    norm, condition = nn.BatchNorm2d(2), nn.Parameter(X.clone())
    apart = [
        critic_with(layer) for layer in (nn.BatchNorm2d(3).eval(), nn.InstanceNorm2d(3), nn.GroupNorm(1, 3))
    ]
    apart.append(lambda x: x * norm(2 * condition))
    apart.append(lambda x: F.batch_norm(x.reshape(1, 8, 25), None, None, training=True).view_as(x))
    with maml.Policy(route), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for critic in apart:
            maml.gradient_penalty(critic, X, X)
        maml.gradient_penalty(norm, X[:1], X[:1])
    assert not caught


def test_the_watch_ends_with_an_exception():
    with pytest.raises(ZeroDivisionError):
        maml.gradient_penalty(lambda x: 1 / 0, X, X)
    assert not torch.overrides.has_torch_function((X,))
