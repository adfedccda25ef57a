"""`auto`'s rules for a GPU, against times in microseconds from an H100 with PyTorch 2.11.

The table's Triton times are a prototype's with one tile, and `best` is the best of any kernel and tile.
"""

import csv
from pathlib import Path

import pytest
import torch

from maml.kernels import patches, vendor
from maml.kernels.rules import lasting_choice
from maml.kernels.shape import ConvShape

TABLE = Path(__file__).parents[1] / "fixtures/h100_convolution_times.csv"


def shape_of(row):
    groups, images, side, channels, filters, stride = map(int, list(row.values())[:6])
    sizes = (images, groups * channels, side, side), (groups * filters, channels, 3, 3)
    output = images, groups * filters, *[(side - 1) // stride + 1] * 2
    geometry = (stride, stride), (1, 1), (1, 1), groups, False, True
    return ConvShape(*sizes, output, *geometry, torch.float32, torch.device("cuda", 0))


@pytest.mark.parametrize(("precision", "suffix"), [("ieee", ""), ("tf32", "_tf32")])
def test_the_rules_stay_near_the_best_kernel_in_total(precision, suffix, monkeypatch):
    monkeypatch.setattr("maml.kernels.triton.launch.float32_precisions", lambda _: (precision, "ieee"))
    monkeypatch.setattr(vendor, "library", lambda shape: "cuDNN")
    monkeypatch.setattr(patches, "positions_that_fit", lambda shape: 2**30)  # It asks the card.
    rows = list(csv.DictReader(TABLE.read_text().splitlines()))
    chosen = sum(float(row[lasting_choice(shape_of(row), row["direction"])[0].name + suffix]) for row in rows)
    assert 1 <= chosen / sum(float(row["best" + suffix]) for row in rows) < 1.3
