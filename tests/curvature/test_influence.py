"""The example that ranks training images by influence, on generated data."""

import ast
import runpy
from pathlib import Path

import numpy as np
import pytest
import torch

import maml
import maml.data

EXAMPLE = Path(__file__).parents[2] / "examples" / "influence.py"


def test_influence_predicts_retraining_and_ranks_a_wrong_label_as_the_most_harmful():
    example, labels = runpy.run_path(str(EXAMPLE)), torch.arange(620) % 10
    images = (torch.randn(10, 6)[labels] + 0.5 * torch.randn(620, 6)).double()
    images[7], labels[7] = images[600], 5
    training, test = (images[:600], labels[:600]), (images[600:604], labels[600:604])
    influence, left_out, real = example["study"](training, test, 8)
    predicted = influence[left_out]
    # A correlation would not notice a wrong scale.
    assert (predicted - real).norm() < 0.1 * real.norm()
    found = example["correlations"](predicted, real)
    assert found.min() > 0.99
    assert found[0].item() == pytest.approx(np.corrcoef(predicted[:, 0], real[:, 0])[0, 1])
    assert influence[:, 0].argmin() == 7


def test_it_uses_only_public_names():
    public = {f"maml.{key}" for key in maml.__all__} | {f"maml.data.{key}" for key in maml.data.__all__}
    used = set()
    for node in ast.walk(ast.parse(EXAMPLE.read_text())):
        if isinstance(node, ast.ImportFrom):
            used |= {f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Attribute):
            used.add(ast.unparse(node))
    assert set() < {key for key in used if key.startswith("maml.")} <= public
