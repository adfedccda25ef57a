from contextlib import suppress

import pytest
import torch
from torch import nn

from maml.functional.weights import Rebindable
from tests.support.meta_oracle import Wired, snapshot


def test_tied_and_repeated_modules_all_get_the_new_weight():
    first, second = nn.Linear(1, 1, bias=False), nn.Linear(1, 1, bias=False)
    second.weight = first.weight
    model = nn.Sequential(first, second, first)
    before = snapshot(model)
    output = Rebindable(model).run({"0.weight": torch.tensor([[2.0]])}, {}, lambda: model(torch.ones(1)))
    assert output == 8
    assert snapshot(model) == before


def test_buffers_follow_writes_and_assignments():
    def wiring(self):
        self.written.add_(1)
        self.assigned = self.assigned + 2

    model = Wired(wiring, written=nn.Buffer(torch.zeros(())), assigned=nn.Buffer(torch.zeros(())))
    rebindable, before = Rebindable(model), snapshot(model)
    buffers = rebindable.copy_buffers()
    for _ in range(2):
        rebindable.run({}, buffers, model)
    assert buffers == {"written": 2, "assigned": 4}
    assert snapshot(model) == before


@pytest.mark.parametrize("fails", [False, True])
def test_what_the_model_stores_on_itself_is_undone(fails):
    def wiring(self):
        self.table, self.length = torch.ones(3), 3
        self.state = (self.table, self.table)
        self.empty = self.table
        self.register_buffer("late", self.table)
        self.eval()
        if fails:
            raise KeyError

    model = Wired(wiring, table=torch.ones(1), length=1)
    model.register_buffer("empty", None)
    before = snapshot(model)
    with suppress(KeyError):
        Rebindable(model).run({}, {}, model)
    assert snapshot(model) == before
