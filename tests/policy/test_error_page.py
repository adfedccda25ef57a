"""docs/errors.md says what the code does with each text."""

import re
from pathlib import Path

import pytest
import torch

import maml
from tests.support.refusing import refusing

PAGE = (Path(__file__).resolve().parents[2] / "docs" / "errors.md").read_text(encoding="utf-8")
TABLE = PAGE.partition("## A convolution is refused")[2].partition("\n## ")[0]
ROWS = [line.strip("|").split("|") for line in TABLE.splitlines() if line.startswith("| `")]
# A text in brackets is only another ending or beginning of the one before it.
CASES = [(text, row[2]) for row in ROWS for text in re.findall(r"`(.+?)`", re.sub(r"\(or .*?\)", "", row[0]))]
# The page's words, and the report's for the kind of refusal.
ACTIONS = {
    "Raises it": None,
    "remembers": "unsupported",
    "does not remember": "out of memory",
    "again next time": "unexplained",
    "Synchronises": "unexplained",
}


def test_the_table_covers_every_kind_of_refusal():
    assert all(words in TABLE for words in ACTIONS)
    assert len(CASES) > len(ROWS) >= len(ACTIONS)


@pytest.mark.parametrize(("text", "action"), CASES, ids=[text for text, _ in CASES])
def test_a_refusal_is_treated_as_the_page_says(text, action):
    (expected,) = (kind for words, kind in ACTIONS.items() if words in action)
    x = torch.ones(1, 1, 2)
    with refusing(text, routes=("cudnn",)) as refused, maml.Policy() as policy:
        if expected is None:
            with pytest.raises(RuntimeError, match=re.escape(text)):
                torch.conv1d(x, x)
            return
        with pytest.warns(maml.PolicyWarning, match="refused"):
            assert [torch.conv1d(x, x).item() for _ in range(2)] == [2, 2]
    assert {row.reason for row in policy.report().rows} == {f"fallback: cudnn refused ({expected})"}
    assert len(refused) == (1 if "remembers" in action else 2)
