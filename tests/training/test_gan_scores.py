import math

import torch

from maml.data import load_toy
from maml.training.jobs.gan_scores import Compared, score_samples


def test_samples_that_are_not_finite_get_a_warning():
    data = load_toy()
    held_out, seen, fake = data.test.sample(48, torch.Generator())[0].chunk(3)
    assert not score_samples(data, Compared(held_out, seen, fake), 0, with_controls=True).warning
    fake[3] = math.nan
    report = score_samples(data, Compared(held_out, seen, fake), 0, with_controls=True).as_test_report(1)
    assert "Warning: some samples are not finite" in report
