import random

import pytest

from maml.data.io.text_files import decode_text

LATIN = ["café", "CAFÉ", "007", "NA", "train", "Müller", "ÉCOLE", "a b", "señor", "ÅÄÖ", "x", "Größe", "=1+1"]
OTHERS = ["猫", "кошка", "ΔΘΛ", "🐱", "قطة"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
def test_short_lists_and_tables_are_read_as_they_were_typed(encoding, caplog):
    draw, words = random.Random(0), LATIN + OTHERS * (encoding != "cp1252")
    for _ in range(100):
        heading, row = draw.choice([("", "{}\n"), ("filename,label\n", "1.png,{}\n")])
        text = heading + "".join(
            row.format(draw.choice(words)) for _ in range(draw.choice([0, 1, 2, 3, 5, 40]))
        )
        assert decode_text(text.encode(encoding), "labels.csv") == text
    assert ("labels.csv is not UTF-8" in caplog.text) == (encoding == "cp1252")
