"""Backward passes that autograd cannot see into, and derivatives that PyTorch lacks."""

import shutil
import subprocess

import pytest
import torch
from torch import nn
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import maml
from maml import Policy, UserError
from tests.support.conv_case import random_tensor
from tests.support.derivatives import assert_near
from tests.support.meta_oracle import Wired, mse

pytestmark = pytest.mark.filterwarnings("error::maml.PolicyWarning", "ignore:.*torch.jit.script")

X, Y = random_tensor((4, 3), 0), random_tensor((4, 3), 1)


def function(forward, backward, *, saves=True):
    class Mine(torch.autograd.Function):
        generate_vmap_rule = True

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs[:saves])
            ctx.save_for_forward(*inputs[:saves])

    Mine.forward = staticmethod(lambda x: forward(x))
    Mine.backward = Mine.jvp = staticmethod(lambda ctx, g: backward(g, *ctx.saved_tensors))
    return Mine.apply


@torch.library.custom_op("maml_test::sine", mutates_args=())
def custom_sine(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


@torch.library.custom_op("maml_test::cube", mutates_args=())
def custom_cube(x: torch.Tensor) -> torch.Tensor:
    return x**3


@torch.library.custom_op("maml_test::cube_slope", mutates_args=())
def cube_slope(g: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return 3 * g * x**2


def save_input(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


custom_sine.register_autograd(
    lambda ctx, g: (g * ctx.saved_tensors[0].cos()).detach(), setup_context=save_input
)
custom_cube.register_autograd(lambda ctx, g: cube_slope(g, *ctx.saved_tensors), setup_context=save_input)

SINE = function(torch.sin, lambda g, x: g * x.cos())
OPAQUE = {
    "no_grad": function(torch.sin, torch.no_grad()(lambda g, x: g * x.cos())),
    "numpy": function(torch.sin, lambda g, x: torch.from_numpy(g.numpy() * x.detach().cos().numpy())),
    "custom operator": custom_sine,
}
RIGHT = {
    "sine": (SINE, torch.sin),
    "reversal": (function(torch.clone, torch.neg, saves=False), lambda x: 2 * x.detach() - x),
    "opaque reversal": (function(torch.clone, lambda g: -g.detach(), saves=False), lambda x: -x),
    "clipped": (function(torch.sign, lambda g, x: g * (x.abs() < 1)), lambda x: x.clamp(-1, 1)),
}


def ending_in(last):
    torch.manual_seed(0)
    return Wired(lambda self, x: last(self.first(x).sin()), first=nn.Linear(3, 3)).double()


def penalty(critic):
    return torch.autograd.grad(maml.gradient_penalty(critic, X, kind="r1"), critic.first.weight)


def as_the_loss(model):
    vector = {name: p.detach().cos() for name, p in model.named_parameters()}
    return maml.hvp(model, lambda output, _: output.sum(), (X, Y), vector).values()


@pytest.mark.parametrize("client", [penalty, as_the_loss])
@pytest.mark.parametrize("last", OPAQUE)
def test_an_opaque_last_operator_is_refused(client, last):
    with Policy(), pytest.raises(UserError, match=r"(Function Mine|operator maml_test_sine): its backward"):
        client(ending_in(OPAQUE[last]))


@pytest.mark.parametrize("client", [penalty, as_the_loss])
@pytest.mark.parametrize("last", RIGHT)
def test_a_right_last_operator_is_silent(client, last):
    with Policy():
        assert_near(*(client(ending_in(each)) for each in RIGHT[last]), 1e-10)


@pytest.mark.parametrize("last", OPAQUE)
def test_a_first_derivative_of_it_is_right_and_silent(last):
    x = X.clone().requires_grad_()
    with Policy():
        assert_near(torch.autograd.grad(OPAQUE[last](x).sum(), x, create_graph=True), [X.cos()], 1e-12)
        assert_near([grad(lambda x: OPAQUE["no_grad"](x).sum())(X)], [X.cos()], 1e-12)


@pytest.mark.parametrize("transform", [grad, jacrev])
@pytest.mark.parametrize("after", [torch.clone, torch.exp])
def test_torch_func_refuses_too(transform, after):
    with Policy():
        assert_near(
            *([transform(transform(lambda x, f=f: after(f(x))))(X[0, 0])] for f in RIGHT["sine"]), 1e-12
        )
        with pytest.raises(UserError, match="Function Mine"):
            transform(transform(lambda x: after(OPAQUE["no_grad"](x))))(X[0, 0])


def keeping(forward, keep, backward, *, saved):
    """A Function whose backward gets `keep(x, y)`, as a saved tensor or as an attribute."""

    class Keeping(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            y = forward(x)
            ctx.save_for_backward(keep(x, y)) if saved else setattr(ctx, "kept", keep(x, y))
            return y

        @staticmethod
        def backward(ctx, g):
            return backward(g, ctx.saved_tensors[0] if saved else ctx.kept)

    return lambda x: Keeping.apply(x).square()


@pytest.mark.parametrize("client", [penalty, as_the_loss])
@pytest.mark.parametrize("saved", [False, True])
def test_a_backward_that_uses_a_detached_value_is_refused(client, saved):
    for parts in [(lambda x, y: x.cos(), torch.mul), (lambda x, y: x, lambda g, x: g * x.detach().cos())]:
        with pytest.raises(UserError, match="Function Keeping: its backward leaves"):
            client(ending_in(keeping(torch.sin, *parts, saved=saved)))


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(
    ("forward", "keep", "backward"),
    [
        (torch.exp, lambda x, y: y, torch.mul),
        (torch.sin, lambda x, y: x, lambda g, x: g * x.cos()),
        (torch.relu, lambda x, y: (x > 0).type_as(x), torch.mul),
        (torch.relu, lambda x, y: 2 * x, lambda g, doubled: g * (doubled > 0)),
        (torch.abs, lambda x, y: x.sign(), torch.mul),
        (torch.square, lambda x, y: x, lambda g, x: g * SINE(x).asin() * 2),
    ],
)
def test_inputs_outputs_and_masks_may_be_kept(forward, keep, backward, saved):
    ours, twin = keeping(forward, keep, backward, saved=saved), lambda x: forward(x).square()
    assert_near(penalty(ending_in(ours)), penalty(ending_in(twin)), 1e-10)


@pytest.mark.parametrize(
    ("keep", "slope", "right"),
    [
        (torch.cos, lambda kept: kept, False),
        (lambda x: x, lambda kept: kept.detach().cos(), False),
        (lambda x: x, torch.cos, True),
    ],
)
def test_batched_tasks_hide_no_detached_value(keep, slope, right):
    class Sine(torch.autograd.Function):
        generate_vmap_rule = True
        forward = staticmethod(lambda x: x.sin())
        setup_context = staticmethod(lambda ctx, inputs, output: ctx.save_for_backward(keep(inputs[0])))
        backward = staticmethod(lambda ctx, g: g * slope(*ctx.saved_tensors))

    def meta_gradient(last):
        model, support = ending_in(last), (torch.stack((X, Y)), torch.stack((Y, X)))
        with Policy():  # A new one, which would warn if the tasks were not batched.
            maml.meta_backward(model, mse, support, support[::-1], lr=0.1)
        return [model.first.weight.grad]

    if right:
        assert_near(meta_gradient(Sine.apply), meta_gradient(torch.sin), 1e-10)
    else:
        with pytest.raises(UserError, match="Function Sine: its backward leaves"):
            meta_gradient(Sine.apply)


def test_a_backward_that_raises_leaves_no_mode_behind():
    with pytest.raises(ZeroDivisionError):
        penalty(ending_in(function(torch.sin, lambda g, x: 1 / 0)))
    assert not torch.overrides.has_torch_function((X,))


def forward(f):
    return lambda x: jvp(f, (x,), (Y,))[1]


@pytest.mark.parametrize(
    "nesting",
    [
        lambda f: forward(forward(f)),
        lambda f: forward(forward(forward(f))),
        lambda f: jacfwd(jacfwd(f)),
        lambda f: jacrev(forward(f)),
        lambda f: forward(forward(vmap(f))),
        lambda f: forward(vmap(jacfwd(f))),
        hessian,
    ],
)
def test_forward_mode_through_a_function_nests(nesting):
    with Policy():
        actual, expected = (nesting(lambda x, f=f: f(x * x).exp())(X) for f in RIGHT["sine"])
    assert_near([actual], [expected], 1e-12)


def kept_graph(model):
    matrix = maml.Hessian(model, mse, (X, Y))
    return matrix @ {name: torch.ones_like(p) for name, p in model.named_parameters()}


def meta_gradient(model):
    return maml.meta_backward(model, mse, (X[None], Y[None]), (X[None], Y[None]), steps=1, lr=0.1)


@pytest.mark.parametrize("client", [as_the_loss, kept_graph, meta_gradient])
@pytest.mark.parametrize(
    ("last", "name"),
    [
        (custom_cube, "maml_test.cube_slope"),
        (lambda x: torch.special.zeta(x + 3, 2.0), "zeta"),
        (lambda x: torch.distributions.Beta(x.exp(), 2.0).rsample(), "Dirichlet"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*one at a time", "ignore:There is a performance drop")
def test_a_missing_derivative_names_the_operator_and_a_way_out(client, last, name):
    with pytest.raises(UserError, match=f"{name}.*first_order=True") as caught:
        client(ending_in(last))
    assert not any(words in str(caught.value) for words in ("register_autograd", "its backward", "issue"))


def test_a_missing_forward_mode_keeps_its_type_and_asks_for_no_issue():
    with Policy(), pytest.raises(NotImplementedError, match=r"igamma.*reverse mode") as caught:
        forward(lambda x: torch.igamma(Y.exp(), x.exp()))(X)
    assert isinstance(caught.value, UserError)
    assert "issue" not in str(caught.value)


SOURCE = """
#include <torch/csrc/autograd/custom_function.h>
#include <torch/library.h>
#include <ATen/TensorOperators.h>
using namespace torch::autograd;
template <bool raw> struct Square : Function<Square<raw>> {
  static at::Tensor forward(AutogradContext* ctx, at::Tensor x) { ctx->save_for_backward({x}); return x * x; }
  static variable_list backward(AutogradContext* ctx, variable_list g) {
    at::Tensor slope = 2 * g[0] * ctx->get_saved_variables()[0];
    return {raw ? slope.detach() : slope};
  }
};
TORCH_LIBRARY(maml_cpp_test, m) {
  m.def("raw", [](at::Tensor x) { return Square<true>::apply(x); });
  m.def("right", [](at::Tensor x) { return Square<false>::apply(x); });
}
"""


@pytest.mark.slow
@pytest.mark.skipif(shutil.which("g++") is None, reason="needs a C++ compiler")
def test_cpp_functions(tmp_path):
    from torch.utils.cpp_extension import include_paths, library_paths

    library = tmp_path / "squares.so"
    paths = [*(f"-I{path}" for path in include_paths()), *(f"-L{path}" for path in library_paths())]
    command = ["g++", "-std=c++20", "-w", "-shared", "-fPIC", "-x", "c++", "-", "-o", library, *paths]
    subprocess.run([*command, "-ltorch_cpu", "-lc10"], input=SOURCE.encode(), check=True)
    torch.ops.load_library(library)
    for client in (penalty, as_the_loss, lambda model: kept_graph(model).values()):
        with Policy():
            assert_near(*(client(ending_in(f)) for f in (torch.ops.maml_cpp_test.right, torch.square)), 1e-10)
            with pytest.raises(UserError, match=r"C\+\+ autograd Function Square<true>"):
                client(ending_in(torch.ops.maml_cpp_test.raw))
