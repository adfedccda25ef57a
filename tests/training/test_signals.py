"""Signals that reach the loop in the middle of a step."""

import signal
import sys
import threading
from functools import partial

import pytest

from maml.errors import Stopped
from maml.training import signals
from tests.support.counter import Counter, checkpoint, logged_steps, run

NAMES = ("SIGINT", "SIGTERM", "SIGUSR1", "SIGUSR2", "SIGHUP")


@pytest.fixture(autouse=True)
def usual_handlers():
    """Whatever started the tests may ignore some."""
    usual = {signal.Signals[name]: signal.SIG_DFL for name in NAMES}
    usual[signal.SIGINT] = signal.default_int_handler
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield usual
    for number, handler in before.items():
        signal.signal(number, handler)


def signalled(number, step=3):
    return Counter(during={step: partial(signal.raise_signal, number)})


@pytest.mark.parametrize("name", NAMES)
def test_a_signal_saves_the_step_and_says_how_to_go_on(tmp_path, capsys, usual_handlers, name):
    path = tmp_path / "a run"
    with pytest.raises(Stopped) as stop:
        run(signalled(signal.Signals[name]), path, log_every=7)

    assert stop.value.signal == signal.Signals[name]
    assert checkpoint(path, "last")["model"]["weight"] == 3
    assert f"{name}: saved step 3. To go on:\n  maml train resume='{path}'" in capsys.readouterr().err
    assert {number: signal.getsignal(number) for number in usual_handlers} == usual_handlers
    assert run(Counter(), path)["best_step"] == 4
    assert logged_steps(path)["validation/weight"] == [2, 4, 6, 7]


def test_a_hosts_handler_is_called_after_saving_and_may_let_the_run_go_on(tmp_path):
    seen = []
    signal.signal(signal.SIGUSR2, lambda *_: seen.append(checkpoint(tmp_path, "last")["step"]))
    assert run(signalled(signal.SIGUSR2), tmp_path)["step"] == 7
    assert seen == [3]


def test_an_ignored_signal_stays_ignored(tmp_path):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    assert run(signalled(signal.SIGHUP), tmp_path)["step"] == 7


def test_a_signal_during_the_test_does_not_wait_for_it(tmp_path):
    job = Counter()
    job.test = partial(signal.raise_signal, signal.SIGTERM)
    with pytest.raises(Stopped):
        run(job, tmp_path)
    assert checkpoint(tmp_path, "last")["step"] == 7
    assert run(Counter(), tmp_path)["test/weight"] == 4


@pytest.mark.parametrize(("seconds", "saved_step"), [(-1, 2), (1000, 3)])
def test_a_second_ctrl_c_does_not_wait_unless_it_is_an_echo(tmp_path, monkeypatch, seconds, saved_step):
    def twice():
        signal.raise_signal(signal.SIGINT)
        monkeypatch.setattr(signals, "_SECONDS_OF_ONE_PRESS", seconds)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(KeyboardInterrupt):
        run(Counter(during={3: twice}), tmp_path, checkpoint_every=2)
    assert checkpoint(tmp_path, "last")["step"] == saved_step


def test_a_pipe_that_the_same_ctrl_c_closed_does_not_prevent_saving(tmp_path, monkeypatch):
    def write(text):
        raise BrokenPipeError

    def press():
        for stream in (sys.stdout, sys.stderr):
            monkeypatch.setattr(stream, "write", write)
        signal.raise_signal(signal.SIGINT)

    with pytest.raises(Stopped):
        run(Counter(during={4: press}), tmp_path)
    monkeypatch.undo()
    assert checkpoint(tmp_path, "last")["step"] == 4


def test_a_run_works_on_another_thread(tmp_path):
    thread = threading.Thread(target=run, args=(Counter(), tmp_path))
    thread.start()
    thread.join()
    assert (tmp_path / "result.json").exists()
