"""Hugging Face models run as they are, with their tasks batched, and agree with a loop over the tasks."""

import random
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import maml
from maml.diagnosis.checking.float64 import Widening
from maml.trees import split_tensors
from tests.support.hugging_face import FAMILIES, batch_for, on_logits, own_loss, stacked, tiny, transformers
from tests.support.meta_oracle import TOLERANCE, assert_batched, batching, reference, trainable

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::maml.PolicyWarning")]
TEXT = [family for family in FAMILIES if family not in ("vit", "dinov2")]


def as_pair(batch, kind=transformers.BatchEncoding):
    return kind({key: value for key, value in batch.items() if key != "labels"}), batch["labels"]


def gradient_of(model, run):
    model.zero_grad()
    run()
    return [p.grad.clone() for p in trainable(model)]


def compare_with_loop(model, support, query, *, stack=False, steps=2):
    """Gives what the report says of the tasks. `Widening` undoes these models' own casts to float32."""
    with Widening(), sdpa_kernel(SDPBackend.MATH):
        losses, outputs = reference(model, own_loss, support, query, steps=steps, lr=0.1)
        expected = torch.autograd.grad(losses.mean(), trainable(model), materialize_grads=True)
    sets = (stacked(support), stacked(query)) if stack else (support, query)
    with maml.Policy() as policy, Widening():
        result = maml.meta_backward(model, own_loss, *sets, steps=steps, lr=0.1)
    assert max(gradient.abs().max() for gradient in expected) > 1e-4
    torch.testing.assert_close([p.grad for p in trainable(model)], list(expected), **TOLERANCE)
    torch.testing.assert_close(result.losses, losses, **TOLERANCE)
    logits = list(result.outputs.logits) if stack else [output.logits for output in result.outputs]
    torch.testing.assert_close(logits, [output.logits for output in outputs], **TOLERANCE)
    return batching(policy)


@pytest.mark.parametrize(
    ("attention", "lora"), [("sdpa", True), ("sdpa", False), ("eager", True), ("eager", False)]
)
@pytest.mark.parametrize("family", FAMILIES)
def test_padded_tasks_share_each_kernel_call(family, attention, lora):
    support, query = ([batch_for(family) for _ in range(3)] for _ in range(2))
    remarks = compare_with_loop(tiny(family, attention, lora), support, query, stack=lora, steps=1)
    assert remarks == ["3 per kernel call"]


@pytest.mark.parametrize("family", ["bert", "llama", "gpt2", "t5"])
def test_tasks_without_padding_form_a_batch_of_their_own(family):
    support, query = ([batch_for(family, padding=p) for p in ("right", None) * 2] for _ in range(2))
    assert compare_with_loop(tiny(family), support, query, stack=True) == ["2 per kernel call"]


@pytest.mark.parametrize("seed", range(60))
@pytest.mark.usefixtures("lone_tasks_are_batched")
def test_generated_tasks(seed):
    draw = random.Random(seed)
    family, tasks = draw.choice(TEXT), draw.choice([1, 2, 3, 5])
    model = tiny(family, draw.choice(["sdpa", "eager"]), draw.random() < 0.5)

    def batches():
        # A causal loss needs two words, and a first word that is no padding.
        examples, length = (
            draw.choice([1, 1, 2, 3]),
            draw.choice([3, 4] if family in ("gpt2", "llama") else [1, 4]),
        )
        paddings = ["right", None] + ["left"] * (family not in ("gpt2", "llama"))
        made = [batch_for(family, examples, length, draw.choice(paddings)) for _ in range(tasks)]
        for batch in made:
            batch["attention_mask"] = batch["attention_mask"].T.contiguous().T.to(kind)
        return made

    kind = draw.choice([torch.int64, torch.bool, torch.float64])
    remarks = compare_with_loop(model, batches(), batches(), stack=draw.random() < 0.5)
    assert all(remark.endswith("per kernel call") for remark in remarks)


@pytest.mark.parametrize("family", ["gpt2", "t5"])
@pytest.mark.parametrize("limit", [1, 2])
def test_the_cache_comes_back_detached_with_a_task_axis(family, limit):
    model, batches = tiny(family), [batch_for(family) for _ in range(3)]
    sets = stacked(batches), stacked(batches)
    before = maml.meta_evaluate(model, own_loss, *sets, tasks_per_batch=limit).step_outputs[0]
    after = maml.meta_backward(model, own_loss, *sets, tasks_per_batch=limit).outputs
    alone = [model(**batch) for batch in batches]
    assert type(before) is type(after) is type(alone[0])
    assert before.logits is before["logits"]
    assert not any(tensor.requires_grad for tensor in split_tensors(after)[0])

    def keys(output):
        (cache,) = (value for value in output.values() if isinstance(value, transformers.Cache))
        return getattr(cache, "cross_attention_cache", cache).layers[0].keys

    torch.testing.assert_close(keys(before), torch.stack(list(map(keys, alone))), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("algorithm", ["maml", "fomaml", "reptile", "anil", "imaml", "meta_sgd"])
@pytest.mark.parametrize("stack", [False, True])
def test_a_learner_takes_an_encoding_as_it_takes_a_dict(algorithm, stack):
    learner, batches = maml.MetaLearner(tiny("bert"), algorithm), [batch_for("bert") for _ in range(4)]

    def backward(kind):
        support, query = (
            as_pair(stacked(part), kind) if stack else [as_pair(batch, kind) for batch in part]
            for part in (batches[:2], batches[2:])
        )
        return gradient_of(learner, lambda: learner.backward(on_logits, support, query))

    with maml.Policy() as policy:
        ours = backward(transformers.BatchEncoding)
    assert batching(policy) == ["2 per kernel call"]
    torch.testing.assert_close(ours, backward(dict), **TOLERANCE)


@pytest.mark.parametrize(
    "stock", [F.cross_entropy, torch.nn.CrossEntropyLoss(), partial(F.cross_entropy, reduction="mean")]
)
def test_a_stock_loss_gets_the_logits(stock):
    model, sets = tiny("bert"), [[as_pair(batch_for("bert")) for _ in range(2)] for _ in range(2)]
    ours, expected = (
        gradient_of(model, partial(maml.meta_backward, model, loss, *sets)) for loss in (stock, on_logits)
    )
    torch.testing.assert_close(ours, expected, **TOLERANCE)


def test_prototypes_replace_a_head_that_lora_has_frozen():
    model, batch = tiny("bert", lora=True), batch_for("bert", examples=3)
    batch["labels"] = torch.arange(3)
    sets, learning = [[as_pair(batch)] * 2] * 2, trainable(model)

    def gradients():
        model.zero_grad()
        maml.MetaLearner(model, "protonet").backward(F.cross_entropy, *sets)
        return [p.grad for p in learning]

    frozen = gradients()
    assert trainable(model) == learning
    assert any(gradient.any() for gradient in frozen)
    learner, (inputs, _) = maml.MetaLearner(model, "protonet"), sets[0][0]
    assert learner.adapt(F.cross_entropy, sets[0][0]).to_module()(**inputs).logits.argmax(1).tolist() == [
        0,
        1,
        2,
    ]
    assert learner.evaluate(F.cross_entropy, *sets).loss < 1.1
    model.classifier.requires_grad_()
    torch.testing.assert_close(frozen, gradients(), **TOLERANCE)


def test_a_new_encoding_for_each_step():
    model = tiny("bert")
    tasks = [[as_pair(batch_for("bert")) for _ in range(3)] for _ in range(2)]

    def one_by_one():
        for *steps, (inputs, targets) in tasks:
            fast = maml.adapt(model, on_logits, maml.PerStep(steps), steps=2)
            (on_logits(fast(**inputs), targets) / 2).backward()

    support, query = [maml.PerStep(task[:2]) for task in tasks], [task[2] for task in tasks]
    with maml.Policy() as policy:
        ours = gradient_of(model, lambda: maml.meta_backward(model, on_logits, support, query, steps=2))
    assert batching(policy) == ["2 per kernel call"]
    torch.testing.assert_close(ours, gradient_of(model, one_by_one), **TOLERANCE)


def test_curvature_takes_an_encoding_as_it_takes_a_dict():
    model, batches = tiny("bert", lora=True), [batch_for("bert", examples) for examples in (1, 3)]
    vector = {name: torch.randn_like(p) for name, p in model.named_parameters() if p.requires_grad}
    dicts = list(map(dict, batches))
    expected = maml.Hessian(model, own_loss, dicts) @ vector
    torch.testing.assert_close(maml.Hessian(model, own_loss, batches) @ vector, expected, **TOLERANCE)
    torch.testing.assert_close(
        maml.hvp(model, on_logits, as_pair(batches[1]), vector),
        maml.hvp(model, own_loss, dicts[1], vector),
        **TOLERANCE,
    )


@pytest.mark.parametrize("family", ["bert", "gpt2"])
def test_check(family):
    found = maml.check(tiny(family, "eager").float(), own_loss, batch_for(family))
    assert (found.policy.status, found.batched.status) == ("ok", "ok")


def test_a_compiled_step_is_replayed_with_its_cache():
    model = tiny("gpt2", lora=True)

    def step(support, query):
        model.zero_grad()
        return maml.meta_backward(model, own_loss, support, query, lr=0.1).outputs

    compiled = maml.compile(step, backend="graph")
    with maml.Policy() as policy:
        for _ in range(4):  # The first call may set something up.
            sets = [stacked([batch_for("gpt2") for _ in range(2)]) for _ in range(2)]
            ours = compiled(*sets), [p.grad for p in trainable(model)]
            theirs = step(*sets), [p.grad for p in trainable(model)]
            assert type(ours[0]) is type(theirs[0])
            torch.testing.assert_close(split_tensors(ours)[0], split_tensors(theirs)[0], rtol=1e-5, atol=1e-7)
    assert_batched(policy)
    assert any(note.remark.startswith("replayed") for note in policy.report().notes)
