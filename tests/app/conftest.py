from contextlib import suppress

import pytest
import torch


@pytest.fixture(autouse=True)
def _pictures_are_not_rendered(monkeypatch, request):
    """That is half of a tiny run's time. A test that looks at them is marked ``renders``."""
    if request.node.get_closest_marker("renders"):
        return
    with suppress(ImportError):
        monkeypatch.setattr("maml.training.jobs.pictures.render", lambda _: torch.zeros(3, 2, 2).byte())
