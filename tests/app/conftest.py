from contextlib import suppress

import pytest
import torch


@pytest.fixture(autouse=True)
def _pictures_are_not_rendered(monkeypatch, request):
    """That is half of a tiny run's time. A test that looks at them is marked ``renders``."""
    if request.node.get_closest_marker("renders"):
        return
    with suppress(ImportError):
        for module in ("gan_pictures", "pictures"):  # The first imports it from the second.
            monkeypatch.setattr(f"maml.training.{module}.render", lambda _: torch.zeros(3, 2, 2).byte())
