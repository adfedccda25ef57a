"""Two processes with DistributedDataParallel get the gradients of one, for everything that is learnt."""

import pytest
from torch.testing import assert_close

import maml
from maml.training.distributed.processes import ALONE
from tests.support import ddp_cases
from tests.support.process_pair import Peer, agent_store

pytestmark = pytest.mark.slow

OPTIONS = [{}, {"find_unused_parameters": True}, {"gradient_as_bucket_view": True, "static_graph": True}]


@pytest.fixture(scope="module")
def peer():
    with agent_store() as environment:
        peer = Peer(environment)
        yield peer
        peer.close()


def assert_like_one(peer, case, *arguments):
    expected = case(ALONE, *arguments)
    for result in peer.joined(case, *arguments):
        assert_close(result, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("algorithm", ["meta_sgd", "meta_curvature", "maml_pp", "anil", "imaml"])
def test_a_learner(peer, algorithm):
    assert_like_one(peer, ddp_cases.learner_steps, algorithm, {})


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_a_learnt_rate(peer, options):
    assert_like_one(peer, ddp_cases.learnt_rate, options)


@pytest.mark.parametrize("in_learner", [False, True])
@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_a_learnt_rule(peer, options, in_learner):
    assert_like_one(peer, ddp_cases.own_rule, options, in_learner)


@pytest.mark.parametrize("options", OPTIONS[:2], ids=str)
def test_a_penalty_alone(peer, options):
    assert_like_one(peer, ddp_cases.penalty_alone, options)


def test_a_penalty_refuses_a_static_graph(peer):
    with pytest.raises(maml.UserError, match="Pass static_graph=False"):
        peer.joined(ddp_cases.penalty_alone, {"static_graph": True})
