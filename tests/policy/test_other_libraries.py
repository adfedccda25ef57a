"""Dynamo, PyTorch's control flow operators, `flex_attention`, FSDP and DTensor."""

import importlib
import pkgutil

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._higher_order_ops import associative_scan, scan, while_loop
from torch._higher_order_ops.map import map as map_rows
from torch.nn.attention.flex_attention import flex_attention
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _get_current_dispatch_mode

import maml
from maml import Policy, UserError, torch_private
from tests.support.conv_case import random_tensor
from tests.support.derivatives import assert_near
from tests.support.meta_oracle import Wired, mse

pytestmark = pytest.mark.filterwarnings("ignore:.*one at a time", "ignore:.*torch.jit")

X, Y = random_tensor((3, 4), 0), random_tensor((3, 4), 1)


def around(middle):
    torch.manual_seed(0)
    parts = {"first": nn.Linear(4, 4), "last": nn.Linear(4, 4)}
    return Wired(lambda self, x: self.last(middle(self.first(x)).tanh()), **parts).double()


def hvp(model):
    return maml.hvp(model, mse, (X, Y), {n: p.detach().cos() for n, p in model.named_parameters()}).values()


def meta_gradient(model):
    support = torch.stack((X, Y)), torch.stack((Y, X))
    maml.meta_backward(model, mse, support, support[::-1], lr=0.1)
    return [p.grad for p in model.parameters()]


def adapted(model):
    return torch.autograd.grad(mse(maml.adapt(model, mse, (X, Y), lr=0.1)(Y), X), list(model.parameters()))


def penalty(model, x=X):
    return torch.autograd.grad(maml.gradient_penalty(model, x, kind="r1"), next(model.parameters()))


CLIENTS = [hvp, meta_gradient, adapted, penalty]


@pytest.mark.parametrize("client", CLIENTS)
def test_a_graph_break_in_a_compiled_loop_swaps_no_operators(client):
    def gated(x):
        for _ in range(2):
            x = x.tanh() * x.sigmoid()
            print(end="")
        return x

    torch.compiler.reset()
    assert_near(client(around(torch.compile(gated, backend="eager"))), client(around(gated)), 1e-10)


def test_every_mode_is_kept_from_dynamo():
    for module in pkgutil.walk_packages(maml.__path__, "maml."):
        if module.name.startswith(("maml.meta", "maml.diagnosis", "maml.compiling", "maml.gan")):
            importlib.import_module(module.name)
    ours = {mode for mode in TorchFunctionMode.__subclasses__() if mode.__module__.startswith("maml.")}
    assert {mode for mode in ours if "torch_private" not in mode.__module__} == set()
    assert torch_private.Mode in ours


def step(h, row):
    h = F.hardsigmoid(h * row + row)  # The body needs the policy too.
    return h, h.clone()


def plain_scan(x):
    rows = [torch.zeros_like(x[0])]
    for row in x:
        rows.append(step(rows[-1], row)[0])
    return torch.stack(rows[1:])


CONTROL_FLOW = {
    "cond": (
        lambda x: torch.cond(x.sum() > 0, lambda t: t.sin() * x, lambda t: t.cos(), (x.exp(),)),
        lambda x: x.exp().sin() * x if x.sum() > 0 else x.exp().cos(),
    ),
    "while_loop": (
        lambda x: while_loop(lambda i, t: i < 2, lambda i, t: (i + 1, t.sin()), (torch.tensor(0), x))[1],
        lambda x: x.sin().sin(),
    ),
    "scan": (lambda x: scan(step, torch.zeros_like(x[0]), x)[1], plain_scan),
    "map": (
        lambda x: map_rows(lambda row, other: row.sin() * other, x, x[0].cos()),
        lambda x: x.sin() * x[0].cos(),
    ),
    "associative_scan": (lambda x: associative_scan(lambda a, b: a * b, x, 0), lambda x: x.cumprod(0)),
}


@pytest.mark.parametrize(
    ("name", "client"), [*((name, hvp) for name in CONTROL_FLOW), *(("scan", each) for each in CLIENTS[1:])]
)
def test_control_flow_is_right_at_second_order(name, client):
    if name == "associative_scan" and torch.__version__ < "2.14":
        pytest.skip("PyTorch has no pointwise associative_scan on a CPU")
    assert_near(*(client(around(middle)) for middle in CONTROL_FLOW[name]), 1e-10)


@pytest.mark.parametrize("name", ["cond", "scan", "map", "associative_scan"])
def test_a_compiled_function_runs_control_flow_eagerly(name):
    if name == "associative_scan" and torch.__version__ < "2.14":
        pytest.skip("PyTorch has no pointwise associative_scan on a CPU")

    def curvature(middle, x):
        (slope,) = torch.autograd.grad(middle(x).sin().sum(), x, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), x)[0]

    (operator, plain), x, compiled = CONTROL_FLOW[name], X.clone().requires_grad_(), maml.compile(curvature)
    with Policy(), pytest.warns(maml.PolicyWarning, match="ran eagerly"):
        assert_near([compiled(operator, x) for _ in range(3)], [curvature(plain, x)] * 3, 1e-10)
    assert _get_current_dispatch_mode() is None


def test_control_flow_that_ran_outside_the_policy_is_refused():
    x = X.clone().requires_grad_()
    y = CONTROL_FLOW["while_loop"][0](x).square().sum()
    with Policy():
        (gradient,) = torch.autograd.grad(y, x, create_graph=True)
    with pytest.raises(UserError, match="second derivative of the operator while_loop"):
        gradient.sum().backward()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("client", CLIENTS)
def test_flex_attention_is_refused_with_the_way_out(client):
    with pytest.raises(UserError, match=r"flex_attention.*scaled_dot_product_attention"):
        client(around(lambda x: flex_attention(*[x[None, None]] * 3)[0, 0]))


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield dist.init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_fsdp_is_refused_everywhere(mesh):
    from torch.distributed.fsdp import fully_shard

    model = around(torch.sin)
    fully_shard(model.last, mesh=mesh)
    hidden = lambda model: maml.gradient_penalty(lambda x: model(x), X, kind="r1").backward()  # noqa: E731
    for client in (*CLIENTS, maml.MetaLearner, lambda m: maml.Hessian(m, mse, [(X, Y)]), hidden):
        with pytest.raises(UserError, match="sharded by FSDP"):
            client(model)


@pytest.mark.skipif(torch.__version__ < "2.14", reason="PyTorch itself raises for this derivative")
def test_convolutions_of_replicated_dtensors_are_right(mesh):
    from torch.distributed.tensor import distribute_module, distribute_tensor

    def critic():
        torch.manual_seed(0)
        return nn.Sequential(nn.Conv2d(1, 2, 1), nn.Tanh()).double()

    images = random_tensor((2, 1, 4, 4), 0)
    (actual,) = penalty(distribute_module(critic(), mesh), distribute_tensor(images, mesh))
    assert_near([actual.full_tensor()], penalty(critic(), images), 1e-10)


def test_tensor_parallelism_is_refused(mesh):
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    with pytest.raises(UserError, match="tensor parallelism"):
        penalty(parallelize_module(around(torch.sin), mesh, {"first": ColwiseParallel()}))
