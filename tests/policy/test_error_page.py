"""docs/errors.md says what the code does with each text."""

import re
from pathlib import Path

import pytest
import torch

from maml.kernels.refusals import Refusal, classify

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "errors.md").read_text(encoding="utf-8")
TABLE = PAGE.partition("## A convolution is refused")[2].partition("\n## ")[0]
ROWS = [line.strip("|").split("|") for line in TABLE.splitlines() if line.startswith("| `")]
# A text in brackets is only another ending or beginning of the one before it.
CASES = [(text, row[2]) for row in ROWS for text in re.findall(r"`(.+?)`", re.sub(r"\(or .*?\)", "", row[0]))]
ACTIONS = {
    "Raises it": None,
    "remembers": Refusal.UNSUPPORTED,
    "does not remember": Refusal.OUT_OF_MEMORY,
    "again next time": Refusal.UNEXPLAINED,
    "Synchronises": Refusal.UNEXPLAINED,
}


def test_the_table_covers_every_kind_of_refusal():
    assert {kind for words, kind in ACTIONS.items() if words in TABLE} == {None, *Refusal}
    assert len(CASES) > len(ROWS) >= len(ACTIONS)


@pytest.mark.parametrize(("text", "action"), CASES, ids=[text for text, _ in CASES])
def test_a_refusal_is_treated_as_the_page_says(text, action):
    (expected,) = (kind for words, kind in ACTIONS.items() if words in action)
    assert classify(RuntimeError(text), torch.device("cpu")) is expected
