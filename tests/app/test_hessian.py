"""`maml hessian`, as a user runs it, against dense float64 Hessians."""

import json
import math
import os
import shutil
import sys
import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
from PIL import Image

from maml.app.commands.hessian_report import as_tables, draw_spectra, summarise
from maml.training.landscape import Effort, measure
from tests.support.commands import main
from tests.support.run_hessians import by_magnitude, highest, task_hessians, wgan_gp_hessian
from tests.training.test_spectra import quadratic

pytestmark = pytest.mark.slow

META = ["trainer.steps=2", "trainer.tasks_per_step=2", "trainer.validation_tasks=2", "trainer.test_tasks=2"]
GAN = ["trainer.steps=2", "trainer.batch_size=8", "trainer.validation_samples=8", "trainer.test_samples=8"]
ROUGH = ["eigenvalues=2", "probes=4", "density_steps=4", "density_probes=1"]


def train(folder, *overrides):
    assert main(["train", *overrides, f"hydra.run.dir={folder}"]) == 0
    return folder


@pytest.fixture(scope="module")
def glyphs(tmp_path_factory):
    return train(tmp_path_factory.mktemp("glyphs") / "run", *META, "model.filters=2", "precision=bf16")


@pytest.fixture(scope="module")
def sinusoid(tmp_path_factory):
    return train(tmp_path_factory.mktemp("sinusoid") / "run", "task=sinusoid", *META, "model.hidden=[6]")


@pytest.fixture(scope="module")
def gan(tmp_path_factory):
    options = ["model.width=4", "model.conditional=true", "algorithm.penalty_weight=3"]
    return train(tmp_path_factory.mktemp("gan") / "run", "task=gan_toy", *GAN, *options)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def analyse(run, *arguments):
    assert main(["hessian", f"run={run}", "output=.", *arguments]) == 0
    return json.loads(Path("hessian.json").read_text())


def assert_matches(section, hessians, count):
    assert (section["size"], section["converged"]) == (len(hessians[0]), True)
    for own, dense in zip(section["each"], hessians, strict=True):
        expected = by_magnitude(dense, count)
        assert own["eigenvalues"] == pytest.approx(expected, abs=2e-3 * abs(expected[0]))
        assert own["top_eigenvalue"] == pytest.approx(highest(dense), rel=2e-3)
    assert section["top_eigenvalue"] == pytest.approx(fmean(map(highest, hessians)), rel=2e-3)
    assert abs(section["trace"] - fmean(h.trace() for h in hessians)) < 4 * section["trace_standard_error"]
    # The spread of one probe of random signs is known.
    probes = 128 // len(hessians)
    errors = [math.sqrt(2 * (h - h.diag().diag()).square().sum() / probes) for h in hessians]
    assert 0.5 < section["trace_standard_error"] / (math.hypot(*errors) / len(errors)) < 2
    assert sum(layer["trace"] for layer in section["layers"].values()) == pytest.approx(
        section["trace"], rel=1e-3
    )
    grid, density = (np.array(section["density"][key]) for key in ("grid", "density"))
    assert density.sum() * (grid[1] - grid[0]) == pytest.approx(1, abs=0.01)
    assert grid[-1] > 0.98 * max(map(highest, hessians))


def test_each_tasks_curvature_before_and_after_adapting_in_float32(glyphs, capsys):
    report = analyse(glyphs, "tasks=2", "eigenvalues=3", "density_probes=2", "algorithm.test_inner_steps=1")
    for name, steps in (("before_adapting", 0), ("after_adapting", 1)):
        section, (hessians, _) = report["sections"][name], task_hessians(glyphs, 2, steps=steps)
        assert_matches(section, hessians, 3)
        numbers = [0.4 * highest(hessian) for hessian in hessians]
        assert section["inner_lr_times_top_eigenvalue"] == pytest.approx(fmean(numbers), rel=2e-3)
        assert section["inner_lr_times_top_eigenvalue_worst"] == pytest.approx(max(numbers), rel=2e-3)
    output = capsys.readouterr().out
    assert f"{section['eigenvalue_magnitudes'][0]:.4g}" in output
    assert "0%, before adapting, task 1/2" in output
    assert "\r" not in output
    assert (report["step"], report["data"], report["inner_steps"]) == (2, "glyphs (synthetic)", 1)


def test_the_query_loss_of_some_parameters_on_other_tasks(sinusoid):
    _, names = task_hessians(sinusoid, 0)
    arguments = ["tasks=2", "eigenvalues=2", "examples=query", "split=test", "seed=5"]
    report = analyse(sinusoid, *arguments, f"parameters=[{names[0]}, *.bias]")
    hessians, _ = task_hessians(sinusoid, 2, steps=10, examples="query", split="test", seed=5)
    rows = [row for row, name in enumerate(names) if name == names[0] or name.endswith("bias")]
    assert len(rows) < len(names)
    assert_matches(report["sections"]["after_adapting"], [h[rows][:, rows] for h in hessians], 2)
    assert "inner_lr_times_top_eigenvalue" not in report["sections"]["after_adapting"]


def test_eigenvalues_of_opposite_signs_do_not_cancel_in_the_mean():
    effort = Effort(1, 1e-3, 2, density_steps=2)
    section = summarise([measure(quadratic(top, 1.0), effort, seed=0, index=0) for top in (-9.0, 7.0)])
    assert (section["eigenvalue_magnitudes"], section["top_eigenvalue"]) == (
        pytest.approx([8]),
        pytest.approx(4),
    )
    assert "8 (negative on 1)" in as_tables({"sections": {"tasks": section}, "failures": {}})


def test_the_alarm_starts_where_a_quadratic_loss_begins_to_rise(sinusoid, capsys):
    """The mean squared error is quadratic in the head."""
    (hessian,), names = task_hessians(sinusoid, 1)
    head = [row for row, name in enumerate(names) if name.startswith("head")]
    limit = 2 / highest(hessian[head][:, head])
    for share in (0.95, 1.3):
        report = analyse(
            sinusoid, *ROUGH, "tasks=1", "algorithm.adapt=head", f"algorithm.inner_lr={share * limit}"
        )
        before, after = report["sections"].values()
        assert ("overshoots" in capsys.readouterr().out) == (after["loss"] > before["loss"]) == (share > 1)
    assert f"from {before['loss']:.3g} to {after['loss']:.3g}" in before["overshoot"]
    assert "above 2 on 1 of 1 tasks (worst 2.6)" in before["overshoot"]


def test_a_rate_above_the_limit_that_lowers_the_loss_raises_no_alarm(glyphs, capsys):
    before, after = analyse(glyphs, *ROUGH, "tasks=1", "algorithm.inner_lr=1")["sections"].values()
    assert before["inner_lr_times_top_eigenvalue"] > 2
    assert after["loss"] < before["loss"]
    assert before["overshoot"] is None
    assert "overshoot" not in capsys.readouterr().out


@pytest.mark.parametrize("parameters", ["*", "head.bias", "head"])
def test_the_inner_rate_goes_with_the_parameters_that_adapt_whichever_are_chosen(
    sinusoid, parameters, capsys
):
    (hessian,), names = task_hessians(sinusoid, 1)
    head = [row for row, name in enumerate(names) if name.startswith("head")]
    report = analyse(sinusoid, *ROUGH, "tasks=1", "algorithm.adapt=head", f"parameters={parameters}")
    section, top, same = (
        report["sections"]["before_adapting"],
        highest(hessian[head][:, head]),
        parameters == "head",
    )
    assert section["inner_lr_times_top_eigenvalue"] == pytest.approx(report["inner_lr"] * top, rel=2e-3)
    assert (section["top_eigenvalue"] == pytest.approx(top, rel=2e-3)) == same
    output = capsys.readouterr().out
    assert ("in the 7 that adapt" in output) != same
    assert "other parameters" not in output
    labels = [line.get_label() for line in draw_spectra(report | {"inner_lr": 2 / top}, "").axes[0].lines]
    assert any("inner rate" in label for label in labels) == same


def test_the_critics_curvature_includes_its_penalty(gan):
    report = analyse(gan, "samples=6", "eigenvalues=3")
    assert_matches(report["sections"]["critic"], [wgan_gp_hessian(gan, 6)], 3)


def test_a_critic_with_noise_and_spectral_norm_repeats_and_needs_trust(capsys):
    targets = [f"model.{role}._target_=tests.support.noisy_pair.{role}" for role in ("generator", "critic")]
    train("run", "task=gan_toy", *GAN, "model=gan_custom", "model.latent=3", *targets)
    assert main(["hessian", "run=run"]) == 2
    assert "trust=true" in capsys.readouterr().err
    first, again, other = (
        analyse("run", *ROUGH, "trust=true", "deterministic=true", f"seed={seed}")["sections"]["critic"]
        for seed in (1, 1, 2)
    )
    assert first["converged"]
    assert first == again != other


def test_where_the_files_go(sinusoid):
    shutil.copytree(sinusoid, "run")
    stored = {file: file.read_bytes() for file in Path("run").rglob("*") if file.is_file()}
    for output, report, plot in [
        ([], "run/hessian.json", "run/hessian.png"),
        (["output=neu, für (1.5)"], "neu, für (1.5)/hessian.json", "neu, für (1.5)/hessian.png"),
        (["output=a/b.c.JSON"], "a/b.c.JSON", "a/b.c.png"),
    ]:
        assert main(["hessian", "run=run", "tasks=1", *ROUGH, *output]) == 0
        assert list(json.loads(Path(report).read_text())["sections"]) == ["before_adapting", "after_adapting"]
        assert Image.open(plot).width > 1000
    assert all(file.read_bytes() == contents for file, contents in stored.items())


def test_a_read_only_run_is_refused_before_the_work_with_a_way_on(sinusoid, monkeypatch, capsys):
    def refuse(dir):
        raise OSError(30, "Read-only file system")

    monkeypatch.setattr(tempfile, "TemporaryFile", refuse)  # Permissions would not stop root.
    assert main(["hessian", f"run={sinusoid}"]) == 2
    output, error = capsys.readouterr()
    assert (output, "Read-only file system" in error, "output=DIR" in error) == ("", True, True)


def test_a_closed_pipe_ends_the_command_without_a_traceback(sinusoid, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["hessian", f"run={sinusoid}", "output=."]) == 141


def test_a_terminal_gets_a_bar(sinusoid, monkeypatch, capsys):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    analyse(sinusoid, *ROUGH, "tasks=1")
    assert "\r  0%|" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("probs=3", "Did you mean probes?"),
        ("task=3", "Did you mean tasks?"),
        ("data.shot=3", "Did you mean data.shots?"),
        ("probes=1", "probes must be a whole number of at least 2"),
        ("eigenvalues=100000", "eigenvalues must be a whole number of at most 1,000"),
        ("density_steps=100000", "density_steps must be a whole number of at most 10,000"),
        ("tasks=0", "tasks must be a whole number of at least 1"),
        ("tolerance=nan", "tolerance must be"),
        ("samples=4", "goes with a GAN run"),
        ("split=val", "The choices are: train, validation, test"),
        ("parameters=nothing*", "nothing*"),
        ("parameters=[]", "names nothing"),
        ("output=x.pdf", "not a .pdf file"),
        ("output=RUN/result.png", "not an earlier result"),
        ("output=RUN/config.yaml/x", "Cannot write"),
    ],
)
def test_a_mistake_is_named_and_leaves_nothing(sinusoid, argument, message, capsys):
    argument = argument.replace("RUN", str(sinusoid))
    assert main(["hessian", f"run={sinusoid}", "output=new", "tasks=1", *ROUGH, argument]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_an_inner_loop_that_diverges_still_gets_its_curvature_before_adapting(sinusoid, capsys):
    report = analyse(sinusoid, *ROUGH, "tasks=1", "algorithm.inner_lr=1e9")
    assert (list(report["sections"]), list(report["failures"])) == (["before_adapting"], ["after_adapting"])
    output = capsys.readouterr().out
    assert "after adapting could not be measured" in output
    assert "Lower algorithm.inner_lr" in " ".join(output.split())


def test_more_eigenvalues_than_parameters_gives_them_all(sinusoid):
    section = analyse(sinusoid, "tasks=1", "parameters=head.bias")["sections"]["before_adapting"]
    # The mean squared error has curvature 2 in the output's bias.
    assert (section["each"][0]["eigenvalues"], section["trace"]) == (pytest.approx([2]), pytest.approx(2))


def test_it_leaves_the_global_generator_alone(gan):
    before = torch.get_rng_state()
    analyse(gan, *ROUGH)
    assert torch.equal(torch.get_rng_state(), before)
