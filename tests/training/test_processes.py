"""Two real processes against one. One process is checked against stock PyTorch in the jobs' own tests."""

import os
import signal
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from maml import UserError
from maml.training.distributed.processes import ALONE, Processes, joined
from tests.support import process_cases as cases
from tests.support.process_cases import CPU, WGAN_GP, gan_job, meta_job
from tests.support.process_pair import Peer, agent_store, as_rank
from tests.support.recipes import DISTINCT_RECIPES

pytestmark = pytest.mark.slow

EXACT, ROUNDING = {"rtol": 0, "atol": 0}, {"rtol": 1e-9, "atol": 1e-11}
WITH_BUFFERS = [(meta_job, "maml_pp"), (gan_job, WGAN_GP, 5, True)]


@pytest.fixture(scope="module")
def peer():
    with agent_store() as environment:
        peer = Peer(environment)
        yield peer
        peer.close()


def check_against_one(peer, *job):
    first, second = peer.joined(cases.train, *job)
    alone = cases.train(ALONE, *job)
    assert_close(first, second, **EXACT)
    assert_close(first["state"], alone["state"], **ROUNDING)
    assert_close(first["metrics"], alone["metrics"], rtol=1e-5, atol=1e-6, check_dtype=False)


@pytest.mark.parametrize(("algorithm", "tasks"), [*((name, 3) for name in DISTINCT_RECIPES), ("maml_pp", 1)])
def test_two_processes_meta_learn_as_one(peer, algorithm, tasks):
    check_against_one(peer, meta_job, algorithm, tasks)


@pytest.mark.parametrize(
    ("changes", "batch", "batch_norm"),
    [
        ({}, 5, False),
        ({"penalty_every": 3, "penalty": "one_sided"}, 4, False),
        *(({"penalty": kind, "loss": "non_saturating"}, 5, False) for kind in ("r1", "r2", "dragan")),
        ({"penalty": "r1_r2", "loss": "relativistic", "augment": True}, 5, False),
        ({}, 3, True),  # Too few to part, so even batch statistics are the whole batch's.
    ],
)
def test_two_processes_train_a_gan_as_one(peer, changes, batch, batch_norm):
    check_against_one(peer, gan_job, replace(WGAN_GP, **changes), batch, batch_norm)


@pytest.mark.parametrize("make", [meta_job, gan_job])
def test_two_processes_replay_their_passes(peer, make):
    (first, replays), (second, _) = peer.joined(cases.train_compiled, make, True)
    assert_close(first, second, **EXACT)
    assert_close(first, peer.joined(cases.train_compiled, make, False)[0][0], **ROUNDING)
    assert replays >= 2


# Each of the 35 test tasks is also scored in a second mode of batch norm.
@pytest.mark.parametrize(("make", "rows"), [(meta_job, [36, 34]), (gan_job, [256, 4])])
def test_evaluation_is_shared_out_and_equals_that_of_one_process(peer, make, rows):
    results = peer.joined(cases.evaluate, make)
    assert [tested for _, tested in results] == rows
    alone, _ = cases.evaluate(ALONE, make)
    for first, second, one in zip(results[0][0], results[1][0], alone, strict=True):
        assert_close(
            (first.metrics, first.histograms), (second.metrics, second.histograms), equal_nan=True, **EXACT
        )
        assert first.metrics == pytest.approx(one.metrics, rel=1e-5, nan_ok=True)
        assert (first.summary, first.conditions) == (one.summary, one.conditions)


@pytest.mark.parametrize("job", WITH_BUFFERS)
def test_the_first_processs_state_resumes_all_exactly(peer, job):
    first, second = peer.joined(cases.resume, *job)
    for state in (first[1], *second):
        assert_close(state, first[0], **EXACT)


@pytest.mark.parametrize("job", WITH_BUFFERS)
def test_a_nan_on_one_process_leaves_no_trace_on_any(peer, job):
    first, second = peer.joined(cases.refuse, *job)
    for message, before, after, later in (first, second, cases.refuse(ALONE, *job)):
        assert message == ("the loss is nan" if job[0] is meta_job else "the critic loss is nan")
        assert_close(after, before, **EXACT)
        assert all(value.isfinite().all() for value in later["model"].values())
    assert_close(first[-1], second[-1], **EXACT)


@pytest.mark.parametrize(("make", "updates"), [(meta_job, 1), (gan_job, 3)])
def test_an_update_is_one_all_reduce(peer, make, updates):
    assert peer.joined(cases.count_messages, make) == ((updates, updates),) * 2
    assert cases.count_messages(ALONE, make) == (0, 0)


def test_awkward_gradients_and_buffers_are_combined(peer):
    expected = {
        "narrow": torch.zeros(2, dtype=torch.bfloat16),
        "wide": torch.full((2,), 1 - 1e-12, dtype=torch.float64),
        "complex": torch.full((2,), 1 - 1j),
        "one_rank": torch.zeros(2),
        "no_rank": torch.ones(2),
        "sparse": torch.tensor([-1.0, 0.0]),
        "mask": torch.tensor([0.1, -torch.inf]),
        "lowest": torch.tensor(4.0),
        "count": torch.tensor(2**60 + 1),
        "flags": torch.tensor([True, False]),
        "late": torch.tensor(1.0),
        "loss": torch.tensor(1.0, dtype=torch.float64),
        "drawn": torch.tensor(7.0),
    }
    for found, with_momentum in peer.joined(cases.update_awkward):
        assert_close(found, expected, rtol=0, atol=1e-15)
        assert with_momentum == {"narrow", "wide", "complex", "one_rank", "sparse"}


def test_values_and_errors_reach_every_process(peer):
    first, second = peer.joined(cases.talk)
    assert first[1] == second[1] != {"pid": peer.pid}
    assert (first[0], *first[2:]) == (True, [1], 3, [[1], []])
    assert (second[0], *second[2:]) == (False, [], 3, [[1], []])


def test_joining_can_be_repeated_and_leaves_nothing(peer):
    assert peer.both(cases.join_twice) == (([1, 1], False, True),) * 2


def test_the_callers_own_group_is_used_and_survives(peer):
    assert peer.both(cases.join_the_callers_group) == ((1, 2.0),) * 2


def test_on_gpus_only_the_update_goes_through_nccl(peer):
    made = ("nccl", cases.PATIENCE, True)
    events = [made, "device", "host", made, "abort"]
    assert peer.both(cases.join_with_gpus) == ((events, 0, False), (events, 1, False))


@pytest.mark.parametrize(("number", "timeout"), [(signal.SIGKILL, 3600), (signal.SIGSTOP, 4)])
def test_a_dead_or_frozen_process_is_a_plain_error(number, timeout):
    with agent_store() as environment:
        peer = Peer(environment)
        try:
            peer.joined(cases.talk)  # Warm, so that it joins in time.
            peer.start(cases.step_until_signalled, number, timeout)
            message = as_rank(0, environment, cases.step_until_signalled, number, timeout)
        finally:
            if number == signal.SIGSTOP:
                os.kill(peer.pid, signal.SIGKILL)
            peer.close()
    assert message.startswith("Process 0 of 2 lost contact")
    assert not dist.is_initialized()


@pytest.mark.parametrize("rank", [0, 1])
def test_a_process_that_never_comes_is_a_plain_error(rank):
    with agent_store() as environment, pytest.raises(UserError, match="2 processes could not join"):
        as_rank(rank, environment, joined(CPU, 0.2).__enter__)
    assert not dist.is_initialized()


@pytest.mark.parametrize("environment", [{}, {"WORLD_SIZE": "4"}, {"RANK": "0", "WORLD_SIZE": "1"}])
def test_one_process_makes_no_group(environment):
    with mock.patch.dict("os.environ", environment, clear=True), joined(CPU, 1) as processes:
        assert processes is ALONE
        assert not dist.is_initialized()
        assert (processes.from_first(lambda: 3), processes.largest(4), processes.first) == (3, 4, True)


@pytest.mark.parametrize("least", [1, 2])
def test_shares_cover_every_row_once_and_weigh_by_size(least):
    for count in range(1, 7):
        for total in range(least, 15):
            shares = [Processes(rank, count).share(total, least=least) for rank in range(count)]
            busy = [(range(total)[share.rows], share.weight) for share in shares if share.weight]
            sizes = [len(rows) for rows, _ in busy]
            assert [row for rows, _ in busy for row in rows] == list(range(total))
            assert [weight for _, weight in busy] == [size / total for size in sizes]
            assert least <= min(sizes) >= max(sizes) - 1
            assert len(busy) == count or total < least * (len(busy) + 1)
            assert all(share.rows == shares[0].rows for share in shares if not share.weight)
