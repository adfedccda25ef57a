"""Random convolutions. Importing this skips the test module where Hypothesis is not installed."""

import pytest

from tests.support.conv_case import random_case

given = pytest.importorskip("hypothesis").given
settings = pytest.importorskip("hypothesis").settings
st = pytest.importorskip("hypothesis.strategies")


def conv_cases(*, sugar=True):
    # Shrinking towards small numbers would spend most examples on 1x1 convolutions.
    return st.randoms(use_true_random=True).map(lambda random: random_case(random, sugar=sugar))
