"""A user's model that misbehaves on request, in whichever process a sweep's job runs."""

import itertools
import multiprocessing
import os
import signal
from pathlib import Path

from torch import nn

import maml


class Moody(nn.Sequential):
    """``mood`` is fine, mistake, fault, death, or a signal's name. ``parent:NAME`` signals the parent.

    A signal is sent in mid-training, once in all: the file ``once`` records it.
    """

    def __init__(self, mood, once):
        if mood == "mistake":
            raise maml.UserError("a mistake of the user's")
        if mood == "fault":
            raise ZeroDivisionError("a fault of the model's")
        if mood == "death":
            os.kill(os.getpid(), signal.SIGKILL)
        super().__init__(nn.Linear(1, 4), nn.Dropout(0.1), nn.Tanh(), nn.Linear(4, 1))
        # Not a number or a list, which would be put back after each task.
        self.mood, self.once, self.count_call = mood, Path(once), itertools.count(1).__next__

    def forward(self, inputs):
        target, _, name = self.mood.rpartition(":")
        if name.startswith("SIG") and self.count_call() == 8 and not self.once.exists():
            self.once.touch()
            if target:  # The parent passes it on.
                held = signal.getsignal(signal.Signals[name])
                received = []
                signal.signal(signal.Signals[name], lambda *arguments: received.append(held(*arguments)))
                os.kill(multiprocessing.parent_process().pid, signal.Signals[name])
                while not received:
                    os.sched_yield()
            else:
                os.kill(os.getpid(), signal.Signals[name])
        return super().forward(inputs)
