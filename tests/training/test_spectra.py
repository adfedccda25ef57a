from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from maml import MetaLearner, Objective
from maml.training.jobs.meta import task_landscape
from maml.training.landscape import Effort, Landscape, mean_density, measure, stability_numbers
from tests.training.test_meta_job import SHAPE, WAYS, make_job


def quadratic(*eigenvalues):
    model, diagonal = nn.ParameterList([torch.ones(len(eigenvalues))]), torch.tensor(eigenvalues)
    return Landscape(model, Objective(lambda model, batch: (batch * model[0] ** 2).sum() / 2), diagonal, 0.5)


@pytest.mark.parametrize("highest", [3.0, 0.0, -1.0])
def test_stability_goes_by_the_highest_eigenvalue_and_not_the_largest(highest):
    spectrum = measure(quadratic(-9.0, -7.0, -2.0, highest), Effort(2, 1e-3, 2), seed=0, index=0)
    assert spectrum.eigenvalues == pytest.approx([-9, -7], rel=1e-3)
    assert stability_numbers([spectrum]) == pytest.approx([0.5 * highest], abs=1e-3)


def test_a_narrow_spectrum_keeps_its_share_of_the_mean_density():
    landscapes = quadratic(1e-4, 2e-4), quadratic(50.0, 100.0)
    spectra = [measure(each, Effort(1, 1e-3, 2, density_steps=2), seed=0, index=0) for each in landscapes]
    grid, density = map(np.array, mean_density(spectra))
    masses = density * (grid[1] - grid[0])
    assert [masses[abs(grid - at) < 10].sum() for at in (0, 50, 100)] == pytest.approx(
        [0.5, 0.25, 0.25], abs=1e-3
    )


@pytest.mark.parametrize("steps", [0, 2])
def test_a_task_with_dropout_and_running_statistics_repeats_and_leaves_the_model(steps):
    layers = nn.Conv2d(1, 2, SHAPE[1] - 1), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten(), nn.Linear(8, WAYS)
    job = make_job(model=nn.Sequential(*layers).double())
    before, stream = (
        {name: value.clone() for name, value in job.model.state_dict().items()},
        torch.get_rng_state(),
    )
    first, again = (
        measure(task_landscape(job, 0, seed=0, steps=steps), Effort(1, 1e-6, 2), seed=0, index=0)
        for _ in range(2)
    )
    assert first.converged
    assert first.top == pytest.approx(again.top, rel=1e-5)
    torch.testing.assert_close(job.model.state_dict(), before, rtol=0, atol=0)
    assert torch.equal(torch.get_rng_state(), stream)
    assert all(module.training for module in job.model.modules())


@pytest.mark.parametrize(("mode", "training"), [("frozen", True), ("transductive", False)])
@pytest.mark.filterwarnings("ignore::maml.PolicyWarning")
def test_a_task_has_the_batch_statistics_of_its_inner_loop(mode, training):
    layers = nn.Conv2d(1, 2, SHAPE[1] - 1), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, WAYS)
    job = make_job(model=nn.Sequential(*layers).double())
    job.learner = MetaLearner(job.model, replace(job.algorithm, batch_norm=mode)).train(training)
    landscape = task_landscape(job, 0, seed=0)
    tasks = [landscape.batch]
    first, *_, last = job.learner.evaluate(job.losses("train")[0], tasks, tasks).step_losses[:, 0].tolist()
    assert (landscape.hessian().loss, landscape.adapted_loss()) == pytest.approx((first, last))
    assert job.model[1].training == training
