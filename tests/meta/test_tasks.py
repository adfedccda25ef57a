"""`meta_backward` and `meta_evaluate`: their arguments, their results and what they leave behind."""

from copy import deepcopy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from tests.support.meta_oracle import (
    TOLERANCE,
    Wired,
    assert_batched,
    batching,
    check_finite_differences,
    check_meta_backward,
    mse,
    per_task,
    reference,
    regression_tasks,
    snapshot,
    trainable,
)

SHAPE = (2, 4, 4)


@pytest.fixture
def model(_seeded_float64):
    return nn.Sequential(nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Flatten(), nn.Linear(12, 2))


@pytest.fixture
def sets(model):
    return regression_tasks(SHAPE, 5)


def gradients(model):
    return [p.grad.clone() for p in trainable(model)]


def branching(output, targets):
    return mse(output, targets) * (2 if targets.sum() > 0 else 1)


def decayed(model, batch):
    output = model(batch[0])
    decay = sum(p.square().sum() for p in model.parameters() if p.requires_grad)
    return mse(output, batch[1]) + 0.1 * decay, output


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("steps", [0, 1, 4])
def test_steps_and_orders(model, sets, steps, first_order):
    result, _ = check_meta_backward(model, mse, *sets, steps=steps, lr=0.1, first_order=first_order)
    assert result.support_losses.shape == (steps, 5)
    assert not any(t.requires_grad for t in (result.loss, result.outputs, result.support_losses))


@pytest.mark.parametrize(("limit", "sizes"), [(1, [1]), (2, [2, 1]), (4, [3, 2]), (9, [5])])
def test_several_batches_of_tasks(model, sets, limit, sizes):
    _, policy = check_meta_backward(model, mse, *sets, limit=limit)
    assert batching(policy) == [f"{size} per kernel call" for size in sizes]


@pytest.mark.parametrize("first_order", [False, True])
@pytest.mark.parametrize("kind", ["leaf", "computed", "dict", "per element"])
def test_learnt_rates(model, sets, kind, first_order):
    leaves = [torch.tensor(0.1, requires_grad=True)]
    lr = leaves[0]
    if kind == "computed":
        lr = (lr - 2).exp()
    elif kind == "dict":
        lr = {name: 0.2 for name, _ in model.named_parameters()} | {"0.weight": 0, "4.bias": lr, "1.bias": lr}
    elif kind == "per element":
        lr = {name: (torch.rand_like(p) / 5).requires_grad_() for name, p in model.named_parameters()}
        leaves = list(lr.values())
    check_meta_backward(model, mse, *sets, steps=2, lr=lr, first_order=first_order, leaves=leaves, limit=2)


def test_a_learnt_rate_and_inputs_against_finite_differences(model, sets):
    lr = torch.tensor(0.1, requires_grad=True)
    leaves = [lr, sets[0][0].requires_grad_(), sets[1][0].requires_grad_()]
    maml.meta_backward(model, mse, *sets, lr=lr)
    check_finite_differences(lambda: reference(model, mse, *sets, lr=lr)[0].mean(), leaves)


def test_a_loss_with_its_own_parameters_and_a_query_loss(model, sets):
    learnt = Wired(lambda self, output, y: self.net(output - y).square().mean(), net=nn.Linear(2, 3))
    check_meta_backward(
        model, learnt, *sets, steps=2, query_loss_fn=F.smooth_l1_loss, leaves=trainable(learnt), limit=2
    )


def test_a_loss_that_closes_over_a_computed_tensor(model, sets):
    leaf = torch.tensor(0.3, requires_grad=True)
    scale = leaf.exp()
    check_meta_backward(model, lambda o, y: scale * mse(o, y), *sets, lr=scale / 9, leaves=[leaf], limit=2)


def test_inputs_from_an_encoder(model, sets):
    encoder = nn.Linear(4, 4)
    encoded = [(encoder(x).tanh(), y) for x, y in sets]
    check_meta_backward(model, mse, *encoded, leaves=trainable(encoder), limit=2)


def test_weight_decay_sees_the_trainable_fast_weights(model, sets):
    model[1].weight.requires_grad_(False)
    check_meta_backward(model, maml.Objective(decayed), *sets, steps=2)
    assert model[1].weight.grad is None


@pytest.mark.parametrize("first_order", [False, True])
def test_an_objective_that_closes_over_the_meta_parameters(model, sets, first_order):
    anchors = list(model.parameters())

    def proximal(model, batch):
        pull = sum((p - a).square().sum() for p, a in zip(model.parameters(), anchors, strict=True))
        return mse(model(batch[0]), batch[1]) + pull

    check_meta_backward(
        model, maml.Objective(proximal), *sets, steps=3, lr=0.1, first_order=first_order, limit=2
    )


@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
def test_a_gradient_penalty_in_the_inner_loop(model, sets):
    @maml.Objective
    def penalised(model, batch):
        x = batch[0].detach().requires_grad_()
        output = model(x)
        (slope,) = torch.autograd.grad(output.square().sum(), x, create_graph=True)
        return mse(output, batch[1]) + slope.square().mean()

    sets = [(x[:2], y[:2]) for x, y in sets]
    maml.meta_backward(model, penalised, *sets, lr=0.05)
    # Stock batch norm has no third derivative, so the per-task loop is no oracle here.
    check_finite_differences(
        lambda: maml.meta_evaluate(model, penalised, *sets, lr=0.05).loss, trainable(model)
    )
    model[1] = nn.Identity()
    check_meta_backward(model, penalised, *sets, lr=0.05)


@pytest.mark.parametrize("keywords", [False, True])
def test_structured_inputs_and_outputs(keywords):
    def wiring(self, a, b):
        return {"mean": self.net(a, b), "parts": (a.sum(), self.net(b, a))}

    def loss_fn(output, targets):
        return mse(output["mean"], targets["y"]) + output["parts"][1].square().mean()

    sets = [
        ({"b": x.flip(-1), "a": x} if keywords else (x, x.flip(-1)), {"y": y})
        for x, y in regression_tasks((3,))
    ]
    check_meta_backward(Wired(wiring, net=nn.Bilinear(3, 3, 2)), loss_fn, *sets, lr=0.05, limit=2)


def test_unequal_tasks_are_grouped_and_keep_their_order(model):
    support, query = (
        [(torch.randn(n, *SHAPE), torch.randn(n, 2)) for n in sizes]
        for sizes in ((3, 4, 3, 4, 3), (2, 2, 2, 2, 5))
    )
    result, policy = check_meta_backward(model, mse, support, query, steps=2)
    assert batching(policy) == ["2 per kernel call", "1 per kernel call"]
    columns = [tuple(map(list, zip(*side, strict=True))) for side in (support, query)]
    torch.testing.assert_close(maml.meta_backward(model, mse, *columns, steps=2).outputs, result.outputs)
    check_meta_backward(model, mse, support, regression_tasks(SHAPE, 5)[1])


def test_a_lone_small_task_is_not_mapped(model):
    mapped, sets = [], regression_tasks(SHAPE, 1)
    check_meta_backward(model, mse, *sets, steps=2)
    model.register_forward_hook(lambda _, x, y: mapped.append(torch.func.debug_unwrap(y) is not y))
    maml.meta_backward(model, mse, *sets, steps=2)
    assert mapped[-3:] == [False] * 3


def test_a_data_loaders_list_is_a_pair(model):
    sets = regression_tasks(SHAPE, 2)
    result = maml.meta_backward(model, mse, *map(list, sets))
    torch.testing.assert_close(result.losses, reference(model, mse, *sets)[0], **TOLERANCE)


def test_grad_accumulates_in_the_parameters_layout_and_aliases_nothing(model, sets):
    model.append(
        Wired(lambda self, x: x + self.a + self.b, **{k: nn.Parameter(torch.zeros(2)) for k in "ab"})
    )
    for layout in (torch.contiguous_format, torch.channels_last):
        model.to(memory_format=layout).zero_grad()
        maml.meta_backward(model, mse, *sets)
        once, held = gradients(model), [p.grad for p in model.parameters()]
        assert [g.stride() for g in held] == [p.stride() for p in model.parameters()]
        assert len({t.untyped_storage().data_ptr() for t in [*held, *model.parameters()]}) == 2 * len(held)
        assert not any(g.requires_grad for g in held)
        maml.meta_backward(model, mse, *sets)
        torch.testing.assert_close(held, [2 * g for g in once], **TOLERANCE)


def test_hooks_see_the_whole_gradient_once(model, sets):
    seen = []
    model[4].weight.register_hook(seen.append)
    maml.meta_backward(model, mse, *sets, steps=2, tasks_per_batch=2)
    torch.testing.assert_close(seen, [model[4].weight.grad])


@pytest.mark.parametrize("route", ["auto", "stock"])
@pytest.mark.parametrize("momentum", [0.1, None])
def test_update_buffers_moves_the_statistics_once(model, sets, momentum, route):
    model[1].momentum = momentum
    model.register_buffer("constant", torch.tensor([0.1, -torch.inf]))
    copies = [deepcopy(model) for _ in range(5)]
    for copy, x in zip(copies, sets[0][0], strict=True):
        copy(x)
    with maml.Policy(route):
        maml.meta_backward(model, mse, *sets, steps=3, update_buffers=True, tasks_per_batch=2)
    for name in ("1.running_mean", "1.running_var"):
        expected = torch.stack([copy.get_buffer(name) for copy in copies]).mean(0)
        torch.testing.assert_close(model.get_buffer(name), expected, **TOLERANCE)
    assert model[1].num_batches_tracked == 1
    assert model.constant.tolist() == [0.1, -torch.inf]


@pytest.mark.parametrize("in_place", [False, True])
def test_each_task_has_its_own_buffers(in_place):
    def wiring(self, x):
        if in_place:
            self.centre.add_(x.mean(0))
        else:
            self.centre = self.centre + x.mean(0)
        return self.net(x - self.centre)

    model = Wired(wiring, net=nn.Linear(3, 2), centre=nn.Buffer(torch.zeros(3)))
    check_meta_backward(model, mse, *regression_tasks((3,)), steps=2, lr=0.1)
    with pytest.warns(maml.PolicyWarning):
        check_meta_backward(model.eval(), mse, *regression_tasks((3,)), steps=2, lr=0.1, batched=False)
    assert not model.centre.any()


def test_what_cannot_be_batched_gets_the_loop_a_warning_and_the_reason(model, sets):
    with pytest.warns(maml.PolicyWarning, match="control flow") as warned:
        _, policy = check_meta_backward(model, branching, *sets, steps=2, batched=False)
    (remark,) = batching(policy)
    assert len(warned) == 1
    assert "one at a time" in remark
    assert "control flow" in remark


@pytest.mark.filterwarnings("error")
def test_the_stock_route_loops_without_a_warning(model, sets):
    with maml.Policy("stock") as policy:
        result = maml.meta_backward(model, mse, *sets)
    assert "one at a time" in batching(policy)[0]
    torch.testing.assert_close(result.losses, reference(model, mse, *sets)[0], **TOLERANCE)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("run", [maml.meta_backward, maml.meta_evaluate])
def test_the_users_own_error_surfaces_undisguised(model, run):
    before = snapshot(model)
    with pytest.raises(RuntimeError, match=r"\([34]x27 and 12x2\)") as raised:
        run(model, mse, *regression_tasks((2, 5, 5)))
    assert raised.value.__context__ is None
    assert snapshot(model) == before


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_a_late_failure_changes_nothing(model, sets, error):
    scale, calls = torch.tensor(2.0, requires_grad=True), []

    def failing(output, targets):
        calls.append(None)
        if len(calls) > 3:
            raise error
        return scale * mse(output, targets)

    maml.meta_backward(model, mse, *sets)
    before, grads = snapshot(model), gradients(model)
    with pytest.raises(error):
        maml.meta_backward(model, failing, *sets, tasks_per_batch=2, update_buffers=True)
    assert snapshot(model) == before
    torch.testing.assert_close(gradients(model), grads, rtol=0, atol=0)
    assert scale.grad is None


def test_a_rate_whose_graph_is_spent_changes_no_grad(model, sets):
    lr = torch.tensor(-2.0, requires_grad=True).exp()
    lr.backward()
    with pytest.raises(RuntimeError, match="second time"):
        maml.meta_backward(model, mse, *sets, lr=lr)
    assert all(p.grad is None for p in model.parameters())


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_gradients_turned_off(model, sets, mode):
    expected, _ = check_meta_backward(model, mse, *sets, steps=2, lr=0.1)
    grads = gradients(model)
    model.zero_grad()
    with mode(), maml.Policy() as policy:
        before, lr = snapshot(model), torch.tensor(0.1)
        sets = [(x.clone(), y.clone()) for x, y in sets]
        for run in (maml.meta_backward, maml.meta_evaluate):
            torch.testing.assert_close(run(model, mse, *sets, steps=2, lr=lr).loss, expected.loss)
        assert snapshot(model) == before
    assert_batched(policy)
    torch.testing.assert_close(gradients(model), grads, **TOLERANCE)


@pytest.mark.parametrize("route", ["auto", "stock"])
def test_evaluation_scores_every_step(model, sets, route):
    lr = {name: 0.1 for name, _ in model.named_parameters()} | {"0.weight": 0}
    before, loss_fn = snapshot(model), maml.Objective(decayed)
    with maml.Policy(route):
        result = maml.meta_evaluate(model, loss_fn, *sets, steps=2, lr=lr, tasks_per_batch=3)
    for step in range(3):
        losses, outputs = reference(model, loss_fn, *sets, steps=step, lr=lr)
        torch.testing.assert_close(result.step_losses[step], losses, **TOLERANCE)
        torch.testing.assert_close(per_task(result.step_outputs[step]), outputs, **TOLERANCE)
    on_support = reference(model, loss_fn, sets[0], sets[0], steps=1, lr=lr)[0]
    torch.testing.assert_close(result.support_losses[1], on_support, **TOLERANCE)
    assert snapshot(model) == before
    assert all(p.grad is None for p in model.parameters())


def test_only_second_order_records_the_inner_backward_pass(model, sets):
    def recorded(run, **settings):
        seen = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda t: seen.append(torch._C._current_graph_task_id() >= 0) or t.detach(), lambda t: t
        ):
            run(model, mse, *sets, steps=2, **settings)
        assert seen
        return any(seen)

    with maml.Policy() as policy:
        assert recorded(maml.meta_backward)
        assert not recorded(maml.meta_backward, first_order=True)
        assert not recorded(maml.meta_evaluate, lr=torch.tensor(0.1, requires_grad=True))
    assert_batched(policy)


def test_a_whole_meta_step_runs_on_the_meta_device(model):
    model = model.insert(3, nn.MaxPool2d(1)).to("meta", torch.float32)
    x, y = torch.empty(4, 6, *SHAPE).to("meta", torch.float32), torch.zeros(4, 6).to("meta", torch.long)
    optimizer = torch.optim.Adam(model.parameters())
    with maml.Policy() as policy:
        maml.meta_backward(
            model, F.cross_entropy, (x, y), (x, y), steps=2, update_buffers=True, tasks_per_batch=2
        )
        optimizer.step()
        result = maml.meta_evaluate(model, F.cross_entropy, (x, y), (x, y))
    assert_batched(policy)
    assert policy.report().rows
    assert result.outputs.shape == (4, 6, 2)
    assert all(p.grad.is_meta for p in model.parameters())


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("route", ["cudnn", "contiguous", "native"])
def test_float32_on_each_route(model, sets, route, device):
    expected = torch.autograd.grad(reference(model, mse, *sets, lr=0.1)[0].mean(), trainable(model))
    model.to(device, torch.float32)
    with maml.Policy(route) as policy:
        maml.meta_backward(model, mse, *[tuple(t.to(device, torch.float32) for t in s) for s in sets], lr=0.1)
    assert_batched(policy)
    assert {row.route for row in policy.report().rows} == {route}
    atol = 1e-5 if device == "cpu" else 5e-3  # cuDNN may use TF32.
    torch.testing.assert_close([g.cpu().double() for g in gradients(model)], expected, rtol=0, atol=atol)


X, Y = torch.ones(2, 4, 3, dtype=torch.float64), torch.ones(2, 4, 2, dtype=torch.float64)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": len}, "torch.nn.Module"),
        ({"model": nn.Linear(3, 2).requires_grad_(False)}, "nothing to adapt"),
        ({"model": nn.LazyLinear(2)}, "lazy"),
        ({"steps": -1}, "steps"),
        ({"steps": 1.5}, "steps"),
        ({"lr": float("nan")}, "finite"),
        ({"lr": "0.1"}, "finite"),
        ({"lr": torch.ones(5)}, "does not fit"),
        ({"lr": {"weight": 0.1}}, "no rate for bias"),
        ({"lr": {"wieght": 0.1, "bias": 0.1}}, "Did you mean 'weight'"),
        ({"tasks_per_batch": 0}, "tasks_per_batch"),
        ({"tasks_per_batch": True}, "tasks_per_batch"),
        ({"support": (X, Y[:1])}, "leading sizes"),
        ({"support": (X[:1], Y[:1])}, "1 support sets but 2 query"),
        ({"support": []}, "no task"),
        ({"support": (X.numpy(), Y)}, "ndarray"),
        ({"support": (X, Y, Y)}, "pair"),
        ({"loss_fn": nn.MSELoss(reduction="none")}, "one number"),
        ({"loss_fn": nn.MSELoss}, r"MSELoss\(\)"),
        ({"loss_fn": "mse"}, "must be a function"),
        ({"loss_fn": lambda o, y: mse(o.detach(), y)}, "support loss does not depend"),
        ({"query_loss_fn": lambda o, y: mse(o.detach(), y)}, "query loss does not depend"),
    ],
)
def test_bad_arguments(change, message):
    arguments = {"model": nn.Linear(3, 2), "loss_fn": mse, "support": (X, Y), "query": (X, Y)}
    with pytest.raises(maml.UserError, match=message):
        maml.meta_backward(**arguments | change)
