import math

import numpy as np
import pytest
import scipy.linalg
import torch

from maml.data import load_toy
from maml.training.jobs.gan_scores import Compared, fidelity, score_samples


def test_samples_that_are_not_finite_get_a_warning():
    data = load_toy()
    held_out, seen, fake = data.test.sample(48, torch.Generator())[0].chunk(3)
    assert not score_samples(data, Compared(held_out, seen, fake), 0, with_controls=True).warning
    fake[3] = math.nan
    report = score_samples(data, Compared(held_out, seen, fake), 0, with_controls=True).as_test_report(1)
    assert "Warning: some samples are not finite" in report


def test_the_scores_are_their_definitions():
    real, fake = torch.randn(2, 60, 5, generator=torch.Generator().manual_seed(0)).double()
    fake = fake / 3 + 0.1  # Plausible, but without variety.
    a, b = real.T.cov().numpy(), fake.T.cov().numpy()
    fid = (real.mean(0) - fake.mean(0)).square().sum() + np.trace(a + b - 2 * scipy.linalg.sqrtm(a @ b))
    xx, yy, xy = ((x @ y.T / 5 + 1) ** 3 for x, y in ((real, real), (fake, fake), (real, fake)))
    kid = (xx.sum() - xx.trace() + yy.sum() - yy.trace()) / (60 * 59) - 2 * xy.mean()
    scores = fidelity(real, fake)
    assert (scores["fid"], scores["kid"]) == pytest.approx((float(fid), float(kid)))
    assert scores["precision"] > 0.9 > 0.3 > scores["recall"]
