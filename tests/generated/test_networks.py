"""The checks of `tests.support.twins`, on a CPU."""

import random

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.support.networks import random_network
from tests.support.recipes import BATCH_NORM_MODES, RECIPES
from tests.support.tuner import racing
from tests.support.twins import CHECKS, algorithm, compiled, run_check

# Field by field, Hypothesis would mostly vary earlier examples, and favour the plainest values.
SEEDS = st.integers(0, 2**32)

pytestmark = pytest.mark.usefixtures("lone_tasks_are_batched")


@pytest.mark.parametrize("times", [1, pytest.param(4, marks=pytest.mark.slow)])
@pytest.mark.parametrize("check", CHECKS, ids=lambda check: check.__name__)
def test_like_the_plain_twin(check, times):
    @settings(max_examples=CHECKS[check][1] * times, phases=[Phase.generate])
    @given(SEEDS)
    def run(seed):
        run_check(check, "cpu", seed)

    run()


@pytest.mark.parametrize("winner", ["channels-last", "patches"])
def test_a_compiled_call_is_replayed_whichever_kernel_wins_meanwhile(winner):
    with racing(winner):
        policy = run_check(compiled, "cpu", 0)  # Images of one pixel, whose strides the layouts leave open.
    assert any(row.reason.startswith(f"measured: {winner}") for row in policy.report().rows)


@pytest.mark.slow
@pytest.mark.parametrize("batch_norm", BATCH_NORM_MODES)
@pytest.mark.parametrize("name", RECIPES)
def test_every_algorithm_in_every_mode(name, batch_norm):
    networks = SEEDS.map(lambda seed: random_network(random.Random(f"{name}{batch_norm} {seed}")))

    @settings(max_examples=4, phases=[Phase.generate])
    @given(networks.filter(lambda n: any(block.norm == "batch" for block in n.blocks)))
    def run(network):
        algorithm("cpu", network, "auto", name, batch_norm, None)

    run()
