"""A stopped sweep reaches its workers without `os.kill`, which on Windows ends a process at once."""

import signal
import time
from unittest.mock import Mock

import pytest

from maml.app.sweep.worker_signals import stoppable, stopping_workers
from maml.errors import Stopped
from maml.training.signals import Signals, stopping_signals


def test_a_worker_gets_to_finish_its_step(monkeypatch):
    kill = Mock()
    monkeypatch.setattr("os.kill", kill)
    monkeypatch.setattr("multiprocessing.active_children", lambda: [Mock(pid=1)])
    handlers, held_back = {number: signal.getsignal(number) for number in stopping_signals()}, []

    def sweep():
        with stopping_workers() as stop:
            on_signal = signal.getsignal(signal.SIGTERM)
            with pytest.raises(Stopped), stoppable(stop), Signals(None) as signals:
                job(signals, on_signal)

    def job(signals, on_signal):
        on_signal(signal.SIGINT, None)
        give_up = time.monotonic() + 60
        while not signals.pending and time.monotonic() < give_up:
            time.sleep(0.01)
        held_back.append(signals.pending)
        signals.release(signals.pending)

    with pytest.raises(Stopped) as stopped:
        sweep()
    assert (held_back, stopped.value.signal, kill.called) == ([signal.SIGTERM], signal.SIGINT, False)
    assert handlers == {number: signal.getsignal(number) for number in handlers}
