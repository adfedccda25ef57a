import random

import pytest
import torch

from tests.support.input_gradients import check_compiled, check_generated

pytestmark = pytest.mark.cuda


@pytest.mark.parametrize("seed", range(100, 112))
def test_generated_objectives(seed):
    torch.manual_seed(seed)
    check_generated(random.Random(seed), "cuda")


def test_a_compiled_step_is_batched_and_replayed():
    check_compiled("cuda")
