"""Every algorithm on models and tasks that are awkward for it."""

import copy
import pickle
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import maml
from tests.meta.test_meta_learner import EXACT, gradients, network, tasks, trained
from tests.support.meta_oracle import (
    FOR_REGRESSION,
    Wired,
    assert_batched,
    check_finite_differences,
    mse,
    regression_tasks,
)


def tangled():
    """Frozen, unused and tied weights, and norms of every kind, of which one is used twice."""
    model = Wired(
        lambda m, x: m.head(m.bare(m.norm(m.second(m.free(m.norm(m.first(x)).tanh())).tanh()).sin())),
        first=nn.Linear(3, 3),
        second=nn.Linear(3, 3),
        unused=nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2)),
        norm=nn.BatchNorm1d(3, eps=0.1, momentum=None),
        free=nn.BatchNorm1d(3, eps=0.1, track_running_stats=False),
        bare=nn.BatchNorm1d(3, eps=0.1, affine=False),
        head=nn.Linear(3, 2),
    )
    model.second.weight = model.first.weight
    model.first.bias.requires_grad_(False)
    return model, regression_tasks((3,))


def plain(wiring=lambda m, x: m.head(m.body(x))):
    body = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3, eps=0.1), nn.Tanh())
    return Wired(wiring, body=body, head=nn.Linear(3, 2)), regression_tasks((3,))


def ragged():
    return plain()[0], [[(torch.randn(n, 3), torch.randn(n, 2)) for n in ns] for ns in ((3, 5, 3), (4, 2, 4))]


def wide():
    layers = (
        nn.Conv2d(1, 16, 1),
        nn.Conv2d(16, 16, 2),
        nn.BatchNorm2d(16, eps=0.1),
        nn.Tanh(),
        nn.Flatten(),
        nn.Linear(16, 2),
    )
    return nn.Sequential(*layers), regression_tasks((1, 2, 2), tasks=8)


def sequences(wiring, body):
    return Wired(wiring, body=body, head=nn.Linear(4, 2)), regression_tasks((2, 4), tasks=2)


CASES = {
    "tangled": tangled,
    "ragged": ragged,
    "objective": plain,
    "wide": wide,
    "branching": lambda: plain(lambda m, x: m.head(m.body(x if x.sum() > 0 else -x))),
    "checkpointed": lambda: plain(lambda m, x: m.head(checkpoint(m.body, x, use_reentrant=False))),
    "lstm": lambda: sequences(lambda m, x: m.head(m.body(x)[0][:, -1]), nn.LSTM(4, 4, batch_first=True)),
    "attention": lambda: sequences(
        lambda m, x: m.head(m.body(x).mean(1)),
        nn.TransformerEncoderLayer(4, 2, 4, 0.0, "gelu", batch_first=True),
    ),
}
VARIANTS = {name: (name, {}) for name in FOR_REGRESSION} | {
    "maml_pp, second order": ("maml_pp", {"first_order_until": 0, "batch_norm": "transductive"}),
    "proximal, support": ("maml", {"proximal": 0.7, "batch_norm": "support"}),
    "adam, learnt rates": ("meta_sgd", {"inner_optimizer": "adam", "inner_eps": 0.1}),
    "anil, support, multi-step": ("anil", {"batch_norm": "support", "multi_step_until": 4}),
    "imaml, support": ("imaml", {"batch_norm": "support"}),
    "reptile, running": ("reptile", {"batch_norm": "running"}),
}
# Between them, these use every estimator and every part that touches the model.
DISTINCT = ("anil", "boil", "maml_pp", "reptile", "imaml")


def decayed(model, batch):
    outputs = model(batch[0])
    return mse(outputs, batch[1]) + 0.1 * sum(p.pow(4).sum() for p in model.parameters()), outputs


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*not batched")
@pytest.mark.parametrize(
    ("case", "variant"),
    [(c, v) for c in CASES for v in VARIANTS if v in DISTINCT or c in ("tangled", "wide")],
)
def test_the_meta_gradient_is_that_of_finite_differences_or_of_single_tasks(case, variant):
    (model, sets), (algorithm, settings) = CASES[case](), VARIANTS[variant]
    loss = maml.Objective(decayed) if case == "objective" else mse
    learner = trained(model, algorithm, inner_steps=2, **settings)
    start, found = {name: b.clone() for name, b in learner.named_buffers()}, []
    recipe = learner.recipe
    exact = recipe.estimator == "unrolled" and not (recipe.first_order or recipe.first_order_until)
    for route in ("auto",) if exact else ("stock", "auto"):
        learner.zero_grad()
        learner.load_state_dict(start, strict=False)
        with (
            maml.Policy(route) as policy,
            sdpa_kernel(SDPBackend.MATH) if route == "stock" else nullcontext(),
        ):
            result = learner.backward(loss, *sets, step=1)
        found.append(
            (result.losses, gradients(learner), {name: b.clone() for name, b in learner.named_buffers()})
        )
    if case not in ("branching", "checkpointed"):
        assert_batched(policy)
    with torch.inference_mode():
        scores = learner.evaluate(loss, *sets)
        first = [side[0] if case == "ragged" else (side[0][0], side[1][0]) for side in sets]
        fast = learner.adapt(loss, first[0])
    torch.testing.assert_close(fast(first[1][0]), scores.outputs[0], **EXACT)
    if not exact:
        torch.testing.assert_close(*found, rtol=1e-7, atol=1e-9)
    else:
        shares = torch.tensor([0, 0.5, 0.5] if recipe.multi_step_until else [0, 0, 1.0])
        check_finite_differences(
            lambda: (
                shares
                @ learner.evaluate(loss, *sets, steps=2, batch_norm=recipe.batch_norm).step_losses.mean(1)
            ),
            [p for p in learner.parameters() if p.requires_grad],
        )


@pytest.mark.parametrize("algorithm", [*DISTINCT, "meta_curvature"])
def test_autocast_stays_near_the_exact_gradient(algorithm):
    model, sets = plain()
    # A strong pull keeps iMAML's system well conditioned; otherwise it magnifies the rounding.
    exact = trained(model, algorithm, inner_steps=2, proximal=4.0 * (algorithm == "imaml"))
    coarse, singles = copy.deepcopy(exact).float(), [(x.float(), y.float()) for x, y in sets]
    exact.backward(mse, *sets)
    with torch.autocast("cpu", torch.bfloat16), maml.Policy() as policy:
        assert coarse.backward(mse, *singles).outputs.dtype == torch.bfloat16
        assert coarse.evaluate(mse, *singles).loss.isfinite()
    assert_batched(policy)
    ours, theirs = (torch.cat([p.grad.flatten() for p in each.parameters()]) for each in (coarse, exact))
    assert (ours - theirs).norm() < 0.1 * theirs.norm()


@pytest.mark.parametrize("algorithm", ["anil", "meta_curvature", "maml_pp"])
def test_a_copy_however_made_goes_on_as_the_original(algorithm):
    learner, sets = trained(network(), algorithm, first_order_until=1), tasks()
    learner.backward(mse, *sets)
    learner.zero_grad()
    restored = trained(network(), algorithm, first_order_until=1)
    restored.load_state_dict(learner.state_dict())
    copies = restored, copy.deepcopy(learner), pickle.loads(pickle.dumps(learner))
    with torch.no_grad():
        learner.backward(mse, *sets)
    for each in copies:
        each.backward(mse, *sets)
        torch.testing.assert_close(gradients(each), gradients(learner), **EXACT)
        torch.testing.assert_close(each.state_dict(), learner.state_dict(), **EXACT)


@pytest.mark.parametrize("step", [0, 1.5, True])
def test_outer_steps_count_from_one(step):
    with pytest.raises(maml.UserError, match="from 1"):
        trained(network(), "maml").backward(mse, *tasks(), step=step)


def test_what_adapts_follows_freezing_and_unfreezing():
    model, sets = plain()
    model.body.requires_grad_(False)
    early, with_rates = trained(model, "maml"), trained(model, "meta_sgd")
    model.requires_grad_(True).head.requires_grad_(False)
    assert early.adapting == tuple(name for name, _ in model.body.named_parameters("body"))
    torch.testing.assert_close(
        early.evaluate(mse, *sets).losses, trained(model, "maml").evaluate(mse, *sets).losses, **EXACT
    )
    with pytest.raises(maml.UserError, match=r"body\.0\.weight was unfrozen or replaced"):
        with_rates.backward(mse, *sets)
    model.body.requires_grad_(False)
    model.head = nn.Linear(3, 1)
    with pytest.raises(maml.UserError, match=r"head\.weight was unfrozen or replaced"):
        with_rates.backward(mse, *sets)


@pytest.mark.parametrize("algorithm", ["meta_sgd", "meta_curvature"])
def test_a_parameter_frozen_later_keeps_out_of_the_gradient(algorithm):
    model, sets = plain()
    learner = trained(model, algorithm)
    model.body[0].requires_grad_(False)
    learner.backward(mse, *sets)
    assert model.body[0].weight.grad is None
    leaves = [p for p in learner.parameters() if p.requires_grad]
    check_finite_differences(
        lambda: learner.evaluate(mse, *sets, steps=3, batch_norm="transductive").loss, leaves
    )


def test_a_frozen_scale_gets_no_offset():
    model, _ = plain()
    model.body[1].weight.requires_grad_(False)
    assert list(trained(model, "maml_pp").learnt.norm("body.1").offsets(0)) == ["bias"]


def test_anil_evaluates_what_a_model_does_after_its_head_in_eval_mode():
    model, (support, query) = plain(
        lambda m, x: m.head(m.body(x)) if m.training else m.head(m.body(x)).tanh()
    )
    learner = trained(model, "anil")
    learner.backward(mse, support, query)
    expected = learner.adapt(mse, (support[0][0], support[1][0]))(query[0][0])
    torch.testing.assert_close(learner.evaluate(mse, support, query).outputs[0], expected, **EXACT)


def test_the_report_says_that_other_estimators_run_the_body_in_every_step():
    with maml.Policy() as policy:
        trained(network(), "imaml", adapt="head").backward(mse, *tasks())
    assert "ran in every inner step: the estimator is implicit" in str(policy.report())


def test_the_head_is_the_whole_of_a_parametrised_layer():
    layer = nn.utils.parametrizations.weight_norm(nn.Linear(3, 2))
    for model, prefix in ((nn.Sequential(nn.Linear(3, 3), layer), "1"), (layer, "")):
        assert trained(model, "anil").adapting == tuple(name for name, _ in layer.named_parameters(prefix))


def test_imaml_counts_the_inner_weight_decay():
    model, sets = nn.Linear(3, 2), regression_tasks((3,))
    settings = {"proximal": 2.0, "inner_weight_decay": 0.5, "inner_lr": 0.2, "inner_steps": 40}
    trained(model, "maml", **settings).backward(mse, *sets)
    expected = gradients(model)
    model.zero_grad()
    trained(model, "imaml", cg_steps=8, **settings).backward(mse, *sets)
    torch.testing.assert_close(gradients(model), expected, rtol=1e-7, atol=1e-9)
    with pytest.raises(maml.UserError, match="no minimum"):
        trained(model, "imaml", inner_optimizer="adamw", **settings)


@pytest.mark.parametrize("proximal", [0.0, 0.5])
def test_a_layer_that_only_some_steps_use_takes_the_steps_of_torch_optim(proximal):
    def wiring(m, x):
        return m.head(m.even(x) if len(x) == 4 else m.odd(x))

    model = Wired(wiring, even=nn.Linear(3, 3), odd=nn.Linear(3, 3), head=nn.Linear(3, 2))
    sets, stock = regression_tasks((3,), tasks=1), copy.deepcopy(model)
    trained(model, "reptile", inner_steps=4, inner_optimizer="adam", proximal=proximal).backward(mse, *sets)
    optimizer = torch.optim.Adam(stock.parameters(), lr=0.1)
    pairs = list(zip(model.parameters(), stock.parameters(), strict=True))
    for x, y in (sets[0], sets[0], sets[1], sets[1]):
        optimizer.zero_grad()
        pull = proximal and proximal / 2 * sum((p - start.detach()).square().sum() for start, p in pairs)
        (mse(stock(x[0]), y[0]) + pull).backward()
        optimizer.step()
    torch.testing.assert_close([start.grad for start, _ in pairs], [start - p for start, p in pairs], **EXACT)


def test_adam_on_unused_weights_can_be_recomputed():
    model, sets = tangled()
    learner = trained(model, "meta_sgd", inner_optimizer="adam", inner_eps=0.1)
    with pytest.warns(match="memory_budget"), maml.Policy() as policy:
        learner.backward(mse, *sets, memory_budget=1)
    assert "recomputed 3 of 3" in str(policy.report())
    leaves = [p for p in learner.parameters() if p.requires_grad]
    check_finite_differences(
        lambda: learner.evaluate(mse, *sets, steps=3, batch_norm="transductive").loss, leaves
    )


def test_a_checkpointed_model_predicts_by_support_statistics():
    model, (support, query) = CASES["checkpointed"]()
    learner, batch = trained(model, "maml", batch_norm="support"), (support[0][0], support[1][0])
    checkpointed = learner.adapt(mse, batch)(query[0][0])
    with pytest.raises(maml.UserError, match="Turn the checkpointing off"):
        learner.backward(mse, support, query)
    model.wiring = plain()[0].wiring
    outputs = learner.adapt(mse, batch)(query[0][0].requires_grad_())
    assert outputs.requires_grad
    torch.testing.assert_close(checkpointed, outputs, **EXACT)


@pytest.mark.parametrize("listed", [False, True])
def test_an_empty_support_or_query_set_is_refused(listed):
    model, loss = nn.Linear(3, 1), nn.MSELoss()
    full, empty = ((torch.ones(2, count, 3), torch.ones(2, count, 1)) for count in (4, 0))
    if listed:
        full, empty = [(full[0][0], full[1][0])] * 2, [(full[0][0], full[1][0]), (empty[0][0], empty[1][0])]
    learner = maml.MetaLearner(model)
    for call in (partial(maml.meta_backward, model), partial(maml.meta_evaluate, model), learner.backward):
        with pytest.raises(maml.UserError, match=r"support set (of task 1 )?is empty"):
            call(loss, empty, full)
        with pytest.raises(maml.UserError, match=r"query set (of task 1 )?is empty"):
            call(loss, full, empty)
    for call in (partial(maml.adapt, model), learner.adapt):
        with pytest.raises(maml.UserError, match="support set is empty"):
            call(loss, (torch.ones(0, 3), torch.ones(0, 1)))
    assert maml.meta_evaluate(model, loss, empty, full, steps=0).loss.isfinite()
