import math
import re
import time
from dataclasses import replace
from functools import partial

import pytest
import torch

from maml.diagnosis.doctor import examination, machine
from maml.diagnosis.doctor.examination import Trial, relative_errors
from maml.diagnosis.doctor.reported_failures import CASES
from maml.diagnosis.doctor.worker import Worker
from tests.support.commands import main
from tests.support.refusing import refusing, wrapping

GIB = 2**30


@pytest.fixture(autouse=True)
def _small_cases(monkeypatch):
    monkeypatch.setattr(examination, "CASES", [replace(case, quick_size=6, full_size=8) for case in CASES])


def examine(capsys, *arguments):
    """The exit status, each route's results, and the whole text."""
    status, results = main(["doctor", "device=cpu", *arguments]), {}
    text = capsys.readouterr().out
    for route, result in re.findall(r"^    (\w+) +(pass|FAIL) ", text, re.MULTILINE):
        results.setdefault(route, []).append(result)
    return status, results, text


@pytest.mark.slow
def test_a_healthy_machine_passes_every_case_on_every_route(capsys):
    before = torch.get_rng_state()
    status, results, text = examine(capsys)
    assert status == 0
    assert results == {route: ["pass"] * 5 for route in ("stock", "cudnn", "contiguous", "native", "auto")}
    assert f"PyTorch {torch.__version__}" in text
    assert re.search(r"native +pass +\de-\d+ +\d+\.\d +(vectorised loops|patches times a matrix)", text)
    assert "size 6 (reduced from 8)" in text
    assert torch.equal(torch.get_rng_state(), before)


def test_a_refusal_fails_the_forced_routes_and_auto_says_where_it_went(capsys):
    with refusing("CUDNN_STATUS_NOT_SUPPORTED"):
        status, results, text = examine(capsys)
    assert status == 0
    assert results["cudnn"] == results["contiguous"] == ["FAIL"] * 5
    assert results["auto"] == results["native"] == ["pass"] * 5
    assert "calls fell back" in text
    assert re.search(r"Case 3, auto:\n +The forward of .* ran on native", text)


def test_wrong_numbers_fail(capsys):
    with wrapping(lambda route, kernel: lambda *args: 1.1 * kernel(*args), ("cudnn",)):
        status, results, text = examine(capsys)
    assert status == 1
    assert results["auto"] == ["FAIL"] * 5
    assert results["native"] == ["pass"] * 5
    assert "Wrong values" in text


@pytest.mark.parametrize("value", [torch.full((2,), math.nan), torch.ones(1)], ids=["NaN", "shape"])
def test_nan_and_a_wrong_shape_are_never_near(value):
    assert relative_errors({"x": value}, {"x": torch.ones(2)}) == {"x": math.inf}


@pytest.mark.parametrize(("free", "reason"), [(3 * GIB, "needs 8 GiB"), (None, "cannot be watched")])
def test_full_size_is_declined_where_it_could_fill_the_memory(monkeypatch, capsys, free, reason):
    monkeypatch.setattr(machine, "available", lambda: free)
    _, _, text = examine(capsys, "full=true")
    assert reason in text
    assert "size 8" not in text


def test_full_size_runs_in_a_worker_with_half_the_free_memory(monkeypatch, capsys):
    calls = []

    class Inline(Worker):
        def call(self, function, seconds):
            calls.append(self._memory)
            return function()

    monkeypatch.setattr(machine, "available", lambda: 10 * GIB)
    monkeypatch.setattr(examination, "Worker", Inline)
    status, _, text = examine(capsys, "full=true")
    assert (status, calls) == (0, [5 * GIB] * 25)
    assert "reduced" not in text


def test_a_failed_trial_ends_its_process_and_a_lost_one_is_a_failure(monkeypatch):
    monkeypatch.setattr("maml.diagnosis.doctor.worker._START_METHOD", "fork")
    monkeypatch.setattr(examination, "SECONDS_PER_TRIAL", 0.5)
    worker = Worker()
    assert examination.isolated(worker, partial(Trial, None)).failure is None
    assert worker._running is not None
    assert examination.isolated(worker, partial(Trial, "illegal address")).failure == "illegal address"
    assert worker._running is None
    assert examination.isolated(worker, partial(time.sleep, 60)).failure == "Stopped after 0.5 s."
