import pickle

import numpy as np
import pytest

from maml.data import load_folder

pytestmark = pytest.mark.usefixtures("cache")


@pytest.mark.parametrize("label", [int, np.array])
def test_a_class_number_may_be_an_array_of_no_axes(tmp_path, label):
    (root := tmp_path / "set").mkdir()
    for start, split, names in ((0, "train", ("cat", "dog")), (2, "test", ("elk", "fox"))):
        content = {
            "data": np.arange(36, dtype=np.uint8).reshape(4, 3, 3) + 50 * start,
            "labels": [label(start + row // 2) for row in range(4)],
            "catname2label": {name: np.array(number) for number, name in enumerate(names, start)},
        }
        (root / f"{split}.pkl").write_bytes(pickle.dumps(content))
    tasks = load_folder(root, ways=2, shots=1, queries=1, size=3, channels=1)
    assert [*tasks.train.names, *tasks.test.names] == ["cat", "dog", "elk", "fox"]
