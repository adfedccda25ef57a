"""The trainer runs ahead of a GPU, and trains as if it had waited after each step."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

import maml
from maml.data.sampling.classes import ClassSampler
from maml.data.sampling.feeding import Feeds
from maml.data.sampling.training_episodes import Varied, _Augmented
from maml.training.buffers import SavedBuffers
from maml.training.updates import Checks, NonFinite, Rates, Updater, settle_all
from maml.trees import upload
from tests.support.backbones import save_photos, save_timm
from tests.support.counter import Counter, checkpoint, run, scalars
from tests.support.dispatch import Recorder
from tests.support.jobs import checked_config
from tests.support.process_cases import numbers
from tests.support.replays import remarks, replays
from tests.support.waits import counting_waits

pytestmark = pytest.mark.cuda

CUDA = torch.device("cuda")
META = ["task=glyphs", "model.filters=4", "data.ways=2", "data.queries=1", "algorithm.inner_steps=1"]
META += ["trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2"]
META += ["algorithm.test_inner_steps=1"]
RUNNING = [*META, "algorithm=maml_pp", "algorithm.batch_norm=running"]
GAN = ["task=gan_toy", "model.width=8", "trainer.batch_size=4", "algorithm.critic_steps=2"]
GAN += ["trainer.validation_samples=8", "trainer.test_samples=8"]


def build(*overrides):
    return checked_config([*overrides, "deterministic=true", "optimizer.warmup_steps=0"]).build(CUDA)


def sampler(shape=(2, 5, 5), dtype=np.uint8, **options):
    examples = np.random.default_rng(0).integers(256, size=(45, *shape)).astype(dtype)
    examples.setflags(write=False)  # As a memory map is.
    members = torch.arange(45).split([5, 6, 7, 8, 9, 10])
    names = [f"{number // 3}/{number}" for number in range(6)]
    return ClassSampler(examples, members, 3, 2, 3, names=names, **options)


SAMPLERS = {
    "bytes": sampler,
    "turned": lambda: sampler(rotate=True),
    "turned planes": lambda: sampler((4, 4), np.float64, rotate=True),
    "one alphabet": lambda: sampler(rotate=True, within_alphabet=True),
    "regression": lambda: replace(sampler(), examples=torch.rand(3, 45).T, ways=1, targets=torch.rand(45, 2)),
    "numbers": lambda: sampler((), np.int64),
    "varied": lambda: Varied(sampler(rotate=True), {"ways": (2, 3), "shots": (1, 2)}),
}


def assert_feeds_the_hosts_tasks(source, remark):
    said = []
    feed = Feeds(CUDA, said.append).of(source)
    assert [remark in line for line in said] == [True]
    for seed in range(4):
        expected = source.sample(3, torch.Generator().manual_seed(seed))[1:]
        found = feed.episodes(feed.sampler.sample(3, torch.Generator().manual_seed(seed))[1:], CUDA)
        assert found.ways == expected.ways
        torch.testing.assert_close(
            (found.support, found.query),
            (expected.to(CUDA).support, expected.to(CUDA).query),
            rtol=0,
            atol=0,
        )


@pytest.mark.parametrize("name", SAMPLERS)
def test_examples_on_the_device_give_the_hosts_tasks(name):
    assert_feeds_the_hosts_tasks(SAMPLERS[name](), "kept the examples on the device")


def test_other_examples_are_drawn_on_the_host(monkeypatch):
    assert_feeds_the_hosts_tasks(_Augmented(sampler(), 3, 1, True, 0.0), "changed or made")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10_000, 10_000))
    assert_feeds_the_hosts_tasks(sampler(), "too much of the device's memory")


@pytest.mark.slow
def test_images_for_a_frozen_backbone_count_as_drawn_on_the_host(tmp_path):
    save_timm(tmp_path / "resnet")
    save_photos(tmp_path / "photos", {f"kind{kind}": 2 for kind in range(12)})
    data = ["task=folder", f"data.root={tmp_path / 'photos'}", "data.ways=2", "data.queries=1"]
    model = ["model=pretrained", f"model.id={tmp_path / 'resnet'}", "model.learn=nothing", "algorithm=anil"]
    job = build(*data, *model, "data.rotate=true", "trainer.tasks_per_step=2")
    assert job.numbers_drawn >= 8 * math.prod(job.tasks.input_shape)
    assert not any("on the device" in note.remark for note in job.policy.report().notes)


def test_a_sampler_may_refill_its_pinned_buffer_while_an_upload_is_in_flight(monkeypatch):
    class Reads(Recorder):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten._to_copy.default:
                sources.append(args[0])
            return func(*args, **(kwargs or {}))

    # That is what it does to a pinned tensor, and a simulated device has none.
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: tensor)
    buffer, sources = torch.ones(4), []
    with Reads():
        upload(buffer[1:], CUDA)
    buffer.zero_()
    assert [source.tolist() for source in sources] == [[1, 1, 1]]


@pytest.mark.parametrize("overrides", [META, RUNNING, GAN], ids=["maml", "running statistics", "gan"])
def test_a_replayed_step_does_not_wait(overrides, working_graphs):
    job = build(*overrides, "trainer.compile=true")
    for step in range(1, 5):
        job.step(step)
    before = replays(job.policy, "a CUDA graph")
    with counting_waits() as waits:
        launched = [job.launch(step)[1] for step in (5, 6)]
    assert not waits
    assert replays(job.policy, "a CUDA graph") == before + 2
    assert settle_all(launched) == [None, None]


@pytest.mark.parametrize("compiled", ["false", "true"])
@pytest.mark.parametrize("overrides", [RUNNING, GAN], ids=["running statistics", "gan"])
def test_an_unread_failure_leaves_no_trace(overrides, compiled, working_graphs):
    job = build(*overrides, f"trainer.compile={compiled}")
    for step in range(1, 4):
        job.step(step)
    weight = next((job.pair.critic if overrides is GAN else job.model).parameters()).detach()
    before, kept = numbers(job.state_dict()), weight.clone()
    weight.fill_(math.nan)
    failed = job.launch(4)[1]
    weight.copy_(kept)
    torch.testing.assert_close(numbers(job.state_dict()), before, rtol=0, atol=0)
    causes = settle_all([failed, job.launch(5)[1]])
    assert (causes[0].endswith("loss is nan"), causes[1]) == (True, None)
    assert not torch.equal(weight, kept)


def test_a_buffer_that_only_the_host_can_restore_is_settled_at_once():
    norm, checks = nn.BatchNorm1d(2).to(CUDA), Checks()
    updater = Updater(torch.optim.Adam(norm.parameters(), fused=True), Rates(0.1))
    before = numbers(norm.state_dict())
    for loss in (math.nan, 1.0):
        buffers = SavedBuffers(norm)
        norm(torch.eye(2, device=CUDA)).sum().backward()
        if loss == 1:
            norm.running_mean = norm.running_mean + 1
        updater.apply(updater.rate(1), {"loss": torch.tensor(loss, device=CUDA)}, buffers, checks)
    with pytest.raises(NonFinite, match="the loss is nan"):
        checks.settle_if_urgent()
    torch.testing.assert_close(numbers(norm.state_dict()), before, rtol=0, atol=0)


class Descender(Counter):
    """Counts on the device, by an optimiser. The loss of the `bad` steps is infinite."""

    def __init__(self, bad=()):
        super().__init__(peak=100)
        self.device, self.bad, self.threads = CUDA, bad, set()
        self.weight = torch.zeros((), device=CUDA)
        self.updater = Updater(torch.optim.SGD([self.weight.requires_grad_()], fused=True), Rates(1.0))

    def launch(self, step):
        self.threads.add(torch.get_num_threads())
        self.weight.grad, checks = -torch.ones_like(self.weight), Checks()
        loss = torch.full((), math.inf if step in self.bad else step, dtype=torch.float32, device=CUDA)
        return self.updater.apply(1.0, {"loss": loss}, SavedBuffers(), checks)[0], checks


def test_the_loop_counts_and_reports_what_it_reads_late(tmp_path, capsys):
    result = run(Descender({2, 3, 5, 12}), tmp_path, steps=12, log_every=6, validate_every=6, skip_limit=3)
    assert (result["train/skipped_steps"], result["test/weight"]) == (4, 8)
    assert checkpoint(tmp_path, "last")["skipped_in_a_row"] == 1
    assert "step 3: skipped, as the loss is inf (2 so far)" in capsys.readouterr().out
    assert scalars(tmp_path, "train/skipped_steps")[6] == 3


def test_divergence_that_is_read_late_reaches_no_checkpoint(tmp_path):
    periods = dict.fromkeys(("log_every", "validate_every", "checkpoint_every"), 10)
    with pytest.raises(maml.UserError, match="diverged by step 14: the loss is inf"):
        run(Descender({12, 13, 14}), tmp_path, steps=30, skip_limit=3, **periods)
    assert checkpoint(tmp_path, "last")["step"] == 10


def test_the_loops_waits_do_not_grow_with_its_steps(tmp_path):
    counts, periods = [], dict.fromkeys(("log_every", "validate_every", "checkpoint_every"), 100)
    for steps in (3, 30):
        job = Descender()
        with counting_waits() as waits:
            run(job, tmp_path / str(steps), steps=steps, **periods)
        counts.append(len(waits))
    assert counts[0] == counts[1] > 0


@pytest.mark.parametrize(("numbers_drawn", "expected"), [(100, 1), (2**17, 2), (2**30, 3)])
def test_steps_use_the_threads_that_their_batches_need(tmp_path, monkeypatch, numbers_drawn, expected):
    monkeypatch.setattr(Descender, "numbers_drawn", numbers_drawn)
    job, before = Descender(), torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        run(job, tmp_path)
        assert (job.threads, torch.get_num_threads()) == ({expected}, 3)
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("overrides", [META, RUNNING], ids=["maml", "running statistics"])
def test_a_replayed_validation_follows_the_weights(overrides, working_graphs):
    compiled, eager = (build(*overrides, f"trainer.compile={choice}") for choice in ("true", "false"))
    for step in range(1, 5):
        eager.step(step)
        compiled.load_state_dict(eager.state_dict())
        assert compiled.validate().metrics == pytest.approx(eager.validate().metrics, abs=1e-4)
    assert replays(compiled.policy, "a CUDA graph") >= 1, remarks(compiled.policy, "")


@pytest.mark.gpu
@pytest.mark.parametrize("overrides", [META, GAN], ids=["maml", "gan"])
def test_running_ahead_of_a_busy_card_changes_nothing(overrides):
    """A step's pinned memory must not be used again before the card has read it."""
    ahead, waiting = (build(*overrides, "trainer.compile=true") for _ in range(2))
    for step in range(1, 11):
        waiting.step(step)
    for step in range(1, 11):
        torch.cuda._sleep(10**8)
        ahead.launch(step)
    torch.testing.assert_close(*(numbers(job.state_dict()) for job in (ahead, waiting)), rtol=1e-3, atol=1e-4)
