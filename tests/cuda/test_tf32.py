"""Where float32 means float32, whatever cuDNN's default is."""

import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.utils.checkpoint import checkpoint

import maml

pytestmark = pytest.mark.cuda


class Checkpointed(nn.Sequential):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


def gradient(model):
    return torch.cat([p.grad.flatten() for p in model.parameters()])


def adapt(model, x, y):
    fast = maml.adapt(model, mse_loss, (x[0], y[0]))
    mse_loss(fast(x[1]), y[1]).backward()
    return gradient(model)


def meta_backward(model, x, y):
    maml.meta_backward(model, mse_loss, (x, y), (x.flip(0), y))
    return gradient(model)


def learner(model, x, y):
    maml.MetaLearner(model, inner_steps=1).backward(mse_loss, (x, y), (x.flip(0), y))
    return gradient(model)


def hvp(model, x, y):
    vector = {name: p.detach() for name, p in model.named_parameters()}
    return torch.cat([part.flatten() for part in maml.hvp(model, mse_loss, (x[0], y[0]), vector).values()])


def penalty(model, x, y):
    maml.gradient_penalty(lambda x: model(x).sum((1, 2, 3)), x[0], kind="r1").backward()
    return model[0].weight.grad


def plain(model, x, y):
    mse_loss(model(x[0]), y[0]).backward()
    return gradient(model)


def case(dtype=torch.float32, kind=nn.Sequential):
    torch.manual_seed(0)
    model = kind(nn.Conv2d(16, 16, 3, padding=1), nn.Tanh(), nn.Conv2d(16, 16, 3, padding=1))
    return [part.to("cuda", dtype) for part in (model, *torch.randn(2, 2, 4, 16, 8, 8))]


def error(found, run):
    expected = run(*case(torch.float64))
    return ((found - expected).norm() / expected.norm()).item()


@pytest.fixture(autouse=True)
def _as_by_default(_float32_means_float32):
    torch.backends.cudnn.allow_tf32 = True


@pytest.mark.parametrize(
    ("run", "kind"),
    [*((run, nn.Sequential) for run in (adapt, meta_backward, learner, hvp)), (adapt, Checkpointed)],
)
def test_meta_gradients_and_hessians_are_not_rounded(run, kind):
    with maml.Policy("cudnn") as policy:
        found = run(*case(kind=kind))
    assert error(found, run) < 1e-5
    assert not policy.report().tf32
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("run", [penalty, plain])
def test_the_penalty_and_a_plain_policy_follow_the_flags(run):
    with maml.Policy("cudnn") as policy:
        adapt(*case())
        run(*case())
    assert policy.report().tf32


def test_allowing_tf32_for_matrix_products_allows_it_for_convolutions():
    torch.backends.cuda.matmul.allow_tf32 = True
    with maml.Policy("cudnn") as policy:
        adapt(*case())
    assert all("TF32 on" in row.kernel for row in policy.report().rows)


@pytest.mark.parametrize("backend", ["graph", "auto"])
def test_replays_are_not_rounded(backend, working_graphs):
    model, x, y = case()
    step = maml.compile(meta_backward, backend=backend)
    with maml.Policy("cudnn") as policy:
        for _ in range(5):
            model.zero_grad()
            found = step(model, x, y)
    assert any(note.remark.startswith("replayed") for note in policy.report().notes)
    assert error(found, meta_backward) < 1e-5


FLAGS = """
import torch
from maml.policy.tf32 import without_tf32
backends = torch.backends
cudnn = backends.cudnn

def flags():
    '''Also what they would be if the flag for all backends changed.'''
    found, own = [], backends.fp32_precision
    for backends.fp32_precision in ("ieee", "none", own):
        found += [part.fp32_precision for part in (cudnn, cudnn.conv, cudnn.rnn, backends.cuda.matmul)]
    return found

for change in (
    "",
    "backends.cuda.matmul.fp32_precision = 'ieee'; backends.fp32_precision = 'tf32'",
    "backends.fp32_precision = 'none'; cudnn.fp32_precision = 'tf32'",
    "cudnn.fp32_precision = 'none'; cudnn.allow_tf32 = True",
):
    exec(change)
    before = flags()
    assert without_tf32(lambda: cudnn.conv.fp32_precision) == "ieee", change
    assert flags() == before, change
"""


def test_no_flag_stays_changed():
    """In a new process, as PyTorch's first state cannot be set again."""
    result = subprocess.run([sys.executable, "-c", FLAGS], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
