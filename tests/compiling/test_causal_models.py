"""A meta-gradient of Hugging Face's causal models is replayed, and their reads of masks are guarded."""

import pytest
import torch

import maml
from tests.support.hugging_face import CAUSAL, batch_for, own_loss, stacked, tiny

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::maml.PolicyWarning")]


def unmasked(family):
    batch = batch_for(family, padding=None)
    del batch["attention_mask"]
    return batch


def with_positions(*positions):
    return lambda family: unmasked(family) | {"position_ids": torch.tensor([positions] * 2)}


def full_mask(family):
    return batch_for(family, padding=None)


def compare_with_eager(family, makers, *, device="cpu", autocast=False, tasks=1, backend="graph"):
    """Call once with batches from each maker. Gives the number of replays by their remark."""
    model = tiny(family, use_cache=False).to(device, torch.float32)

    def step(support, query):
        model.zero_grad()
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            return maml.meta_backward(model, own_loss, support, query, lr=0.1).losses

    def effects_of(function):
        return torch.cat([function(*sets), *(p.grad.flatten() for p in model.parameters())])

    compiled = maml.compile(step, backend=backend)
    with maml.Policy() as policy:
        step(*[stacked([makers[0](family)] * tasks).to(device)] * 2)  # transformers logs in its first call.
        for make in makers:
            sets = [stacked([make(family) for _ in range(tasks)]).to(device) for _ in range(2)]
            ours, theirs = effects_of(compiled), effects_of(step)
            assert (ours - theirs).norm() < (2e-2 if autocast else 1e-5) * theirs.norm()
    return {note.remark: note.calls for note in policy.report().notes if note.subject == "compile of step"}


@pytest.mark.parametrize("family", CAUSAL)
def test_a_step_without_a_mask_is_replayed_under_autocast(family):
    remarks = compare_with_eager(family, [unmasked] * 4, autocast=True)
    assert remarks["replayed a cleaned graph"] >= 1


@pytest.mark.parametrize(
    ("family", "tasks", "usual", "other"),
    [
        ("gpt2", 1, with_positions(0, 1, 2, 3, 4), with_positions(0, 1, 2, 0, 1)),
        ("qwen2", 1, with_positions(0, 1, 0, 1, 2), with_positions(0, 1, 2, 0, 1)),
        ("gpt_neox", 1, full_mask, batch_for),
        ("llama", 2, batch_for, full_mask),
    ],
)
def test_packed_texts_or_another_mask_give_the_eager_result(family, tasks, usual, other):
    remarks = compare_with_eager(family, [usual] * 4 + [other, usual], tasks=tasks)
    assert remarks["replayed a cleaned graph"] >= 2


@pytest.mark.cuda
@pytest.mark.parametrize(("family", "make"), [("gpt2", unmasked), ("qwen2", batch_for)])
@pytest.mark.filterwarnings("ignore:.*gave another result when it was replayed as a CUDA graph")
def test_a_step_is_captured(family, make):
    remarks = compare_with_eager(family, [make] * 3, device="cuda", autocast=True, backend="auto")
    assert any(remark.startswith("made a CUDA graph") for remark in remarks)


@pytest.mark.cuda
@pytest.mark.gpu
def test_a_cuda_graph_is_replayed_only_for_the_branch_that_it_holds():
    makers = [with_positions(0, 1, 2, 3, 4)] * 5 + [with_positions(0, 1, 2, 0, 1)]
    remarks = compare_with_eager("gpt2", makers, device="cuda", autocast=True, backend="auto")
    assert any(remark.startswith("replayed a CUDA graph") for remark in remarks)
