"""``Adapted.to_module``."""

import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import maml
from maml.models import Conv4
from tests.support.meta_oracle import TOLERANCE, Wired, mse, regression_tasks, snapshot
from tests.support.recipes import BATCH_NORM_MODES


def network():
    layers = nn.Conv2d(2, 3, 3), nn.BatchNorm2d(3), nn.Tanh(), nn.Dropout(0.5), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(12, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))


def one_at_a_time(module, inputs):
    return torch.cat([module(x[None]) for x in inputs])


@pytest.fixture
def fixed_kernels():
    """An automatic policy may move to another kernel between two calls, which changes their last bits."""
    with maml.Policy(deterministic=True):
        yield


@pytest.mark.parametrize("mode", BATCH_NORM_MODES)
@pytest.mark.parametrize("algorithm", ["maml", "anil", "maml_pp"])
def test_a_learners_module_takes_one_example_at_a_time_and_stands_alone(algorithm, mode, fixed_kernels):
    model, (support, query) = network(), regression_tasks((2, 4, 4))
    learner = maml.MetaLearner(model, algorithm, batch_norm=mode, inner_lr=0.1)
    learner.backward(mse, support, query)
    torch.optim.SGD(learner.parameters(), 0.1).step()
    batch, x, before = (support[0][0], support[1][0]), query[0][0], snapshot(model)
    expected = learner.adapt(mse, batch, batch_norm="support" if mode == "transductive" else mode)(x)
    fast = learner.adapt(mse, batch)
    own, state = fast(x), torch.get_rng_state()
    module = fast.to_module()
    assert (type(module), module.training, snapshot(model)) == (nn.Sequential, False, before)
    assert torch.equal(state, torch.get_rng_state())
    torch.testing.assert_close(one_at_a_time(pickle.loads(pickle.dumps(module)), x), expected, **TOLERANCE)
    module(x).sum().backward()
    for tensor in module.state_dict().values():
        tensor.zero_()
    assert all(p.grad is not None and type(p) is nn.Parameter for p in module.parameters())
    assert torch.equal(fast(x), own)
    assert snapshot(model) == before


@pytest.mark.parametrize("training", [False, True])
def test_a_plain_adapted_model_keeps_its_modes_ties_and_frozen_parts(training):
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)).train(training)
    model[2].weight, x = model[0].weight, torch.randn(5, 3)
    model[0].bias.requires_grad_(False)
    fast = maml.adapt(model, mse, (x, x.cos()), steps=2)
    with torch.inference_mode():
        module = fast.to_module()
    assert module[2].weight is module[0].weight
    assert [p.requires_grad for p in module.parameters()] == [p.requires_grad for p in model.parameters()]
    assert not any(p.is_inference() or p.grad_fn for p in module.parameters())
    torch.testing.assert_close(one_at_a_time(fast.to_module().eval(), x), fast(x), **TOLERANCE)
    torch.testing.assert_close(module(x.sin()), fast(x.sin()), **TOLERANCE)


@pytest.mark.filterwarnings("ignore:.*torch.jit.*:FutureWarning", "ignore::DeprecationWarning")
def test_scripted_dropout_is_off_while_the_statistics_are_taken():
    model = nn.Sequential(nn.Linear(3, 3), torch.jit.script(nn.Dropout(0.5)), nn.BatchNorm1d(3))
    x = torch.randn(5, 3)
    module = maml.adapt(model, mse, (x, x.cos())).to_module()
    torch.testing.assert_close(module[2].running_mean, module[0](x).mean(0), **TOLERANCE)
    assert module[1].training


def test_training_on_does_not_change_the_module_of_an_earlier_task():
    (support, query), learner = regression_tasks((2, 4, 4)), maml.MetaLearner(network(), "maml_pp")
    fast, x = learner.adapt(mse, (support[0][0], support[1][0])), query[0][0]
    learner.backward(mse, support, query)
    torch.testing.assert_close(fast.to_module()(x), fast(x), **TOLERANCE)


def test_layers_without_running_statistics_get_the_support_sets():
    model, x, y = Conv4((1, 8, 8), 2, filters=3), torch.randn(6, 1, 8, 8), torch.arange(6) % 2
    fast = maml.adapt(model, F.cross_entropy, maml.PerStep([(x + 1, y), (x, y)]), steps=2)
    module = fast.to_module()
    torch.testing.assert_close(one_at_a_time(module.eval(), x), fast(x), **TOLERANCE)
    torch.testing.assert_close(module.train()(x[:3]), fast(x[:3]), **TOLERANCE)
    assert not list(model.buffers())


@pytest.mark.parametrize(
    ("wiring", "message"),
    [
        (lambda m, x: m.norm(m.norm(x).tanh()), "called more than once"),
        (lambda m, x: F.batch_norm(m.norm(x).tanh(), None, None, training=True), "calls batch_norm itself"),
    ],
)
def test_statistics_that_cannot_be_baked_in_are_named(wiring, message):
    x = torch.randn(5, 3)
    fast = maml.MetaLearner(Wired(wiring, norm=nn.BatchNorm1d(3)), batch_norm="support").adapt(mse, (x, x))
    with pytest.raises(maml.UserError, match=message):
        fast.to_module()


def test_a_language_model_generates_and_is_saved(tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 9, "n_embd": 16, "n_layer": 1, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    text = torch.tensor([[1, 5, 2, 7, 3]])
    loss = maml.Objective(lambda model, ids: model(ids, labels=ids).loss)
    with torch.no_grad():
        fast = maml.adapt(model, loss, text, steps=40, lr=0.03, optimizer=maml.InnerOptimizer("adam"))
    fast.to_module().save_pretrained(tmp_path)
    saved = transformers.GPT2LMHeadModel.from_pretrained(tmp_path)
    torch.testing.assert_close(saved(text).logits, fast(text).logits)
    for each, recites in ((fast.to_module(), True), (saved, True), (model, False)):
        assert torch.equal(each.generate(text[:, :1], max_new_tokens=4, pad_token_id=0), text) == recites
