"""The benchmarks' peers are right, and the run goes on whatever a contender does."""

import pkgutil
from dataclasses import replace

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import launches, measure, meta_workloads
from benchmarks.workload import JAX, JAX_PATCHES, OURS, PLAIN, Setting, Workload


def giving(value):
    return lambda setting: lambda: [torch.full([2], value)]


def refusing_large(setting):
    if not setting.small:
        raise RuntimeError("CUDNN_STATUS_NOT_SUPPORTED")
    return giving(1.0)(setting)


SOUND = Workload("sound", giving(1.0), {PLAIN: giving(1.0)}, lambda: 1.0)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(measure, "_SECONDS_PER_ROUND", 0)
    monkeypatch.setattr(measure, "_large_convolution", lambda device: (lambda: None, 1.0))

    def run(first):
        monkeypatch.setattr(command, "WORKLOADS", {"first": first, "sound": SOUND})
        command.main(["--device=cpu", "--no-memory", "--rounds=2", "--only", "first", "sound"])

    return run


def test_a_peer_that_raises_is_a_result(run, capsys):
    run(replace(SOUND, peers={PLAIN: refusing_large}))
    printed = capsys.readouterr().out
    assert f"{PLAIN} raised RuntimeError: CUDNN_STATUS_NOT_SUPPORTED" in printed
    assert "| none" in printed.partition("summary")[2]


@pytest.mark.parametrize(("ours", "verdict"), [(giving(2.0), "is wrong"), (refusing_large, "raised")])
def test_our_own_fault_fails_the_run_once_the_other_workloads_are_done(run, capsys, ours, verdict):
    with pytest.raises(SystemExit, match=f"On first, .*{OURS} {verdict}"):
        run(replace(SOUND, ours=ours))
    assert "| sound" in capsys.readouterr().out


def test_a_new_process_goes_on_when_a_peer_breaks_the_device(run, monkeypatch):
    started = []
    for module in (measure, command):
        monkeypatch.setattr(module, "is_healthy", lambda device: False)
    monkeypatch.setattr(command, "in_new_process", lambda args, *rest: started.append(rest) or [])
    run(replace(SOUND, peers={PLAIN: refusing_large}))
    assert started == [(["first"], [PLAIN]), (["sound"], [])]


def tiny(pool=False):
    problem = meta_workloads.FewShot(2, 16, 3, pool, ways=3, queries=1, tasks=2, steps=1, lr=0.1)
    return meta_workloads.workload("tiny", problem)


@pytest.mark.parametrize(
    ("peer", "package", "pool"),
    [
        ("vmap, written norm", "torch", True),
        pytest.param(JAX, "jax", True, marks=pytest.mark.slow),
        pytest.param(JAX_PATCHES, "jax", False, marks=pytest.mark.slow),
    ],
)
def test_a_peer_gives_the_plain_loops_meta_gradient(peer, package, pool):
    pytest.importorskip(package)
    result = measure.check(tiny(pool), [peer], torch.device("cpu"))[peer]
    assert result.correct, result


@pytest.mark.parametrize("name", ["attention-bf16", pytest.param("gpt2-small", marks=pytest.mark.slow)])
def test_a_transformer_workload_gives_plain_pytorchs_gradient(name):
    pytest.importorskip("transformers" if "gpt2" in name else "torch")
    result = measure.check(command.WORKLOADS[name], [OURS], torch.device("cpu"))[OURS]
    assert result.correct, result


def test_a_workload_for_a_gpu_is_skipped_by_name(run, capsys):
    run(replace(SOUND, ours=refusing_large, needs_gpu=True))
    assert "Skipping first (it needs a GPU)" in capsys.readouterr().out


def test_a_peer_for_another_device_is_skipped_by_name(capsys):
    assert not measure.check(tiny(), [meta_workloads.GRAPHED], torch.device("cpu"))
    assert f"skipping {meta_workloads.GRAPHED} (a CUDA graph needs a GPU)" in capsys.readouterr().out


@pytest.mark.cuda
def test_each_replay_of_the_plain_loop_gives_its_meta_gradient():
    setting = Setting(torch.device("cuda"), torch.float64)
    plain, replay = (tiny().peers[name](setting) for name in (PLAIN, meta_workloads.GRAPHED))
    for _ in range(2):
        torch.testing.assert_close(replay(), plain())


@pytest.mark.parametrize("name", [name for name in launches._ANSWERS if name.startswith("maml.")])
def test_what_the_count_of_launches_answers_for_exists(name):
    assert callable(pkgutil.resolve_name(name))
