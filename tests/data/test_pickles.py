import collections
import os
import pickle

import numpy as np
import pytest

from maml import UserError
from maml.data import load_folder

pytestmark = pytest.mark.usefixtures("cache")

CUBE = np.arange(36, dtype=np.uint8).reshape(4, 3, 3)
LABELS = np.array([0, 0, 1, 1])


@pytest.fixture
def load(tmp_path):
    def load(data):
        (root := tmp_path / "set").mkdir(exist_ok=True)
        (root / "train.pkl").write_bytes(data)
        (root / "test.pkl").write_bytes(pickle.dumps({"data": CUBE + 100, "labels": list("ccdd")}))
        train = load_folder(root, ways=2, shots=1, queries=1, size=3, channels=1).train
        return np.stack([train.examples[row, 0] for rows in train.members for row in rows.tolist()])

    return load


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_plain_values_come_back(load, protocol):
    strided = CUBE.repeat(2, 1)[:, ::2], CUBE.swapaxes(0, 1).copy().swapaxes(0, 1)
    images = [CUBE, np.asfortranarray(CUBE), *strided, list(CUBE)]
    labels = [*(LABELS.astype(kind) for kind in (">i4", "f4", "?", "U2")), list(LABELS)]
    others = {
        b"plain": (None, 1.5, "é", b"\xff", b"", {1}, CUBE[:0]),
        "classes": collections.defaultdict(list, a=[1]),
    }
    for data, names in zip(images, labels, strict=True):
        value = collections.OrderedDict(others, data=data, labels=names)
        np.testing.assert_array_equal(load(pickle.dumps(value, protocol)), CUBE)
    rows = {"a": np.array([0, 1], ">i4"), "b": [np.int64(2), 3]}
    np.testing.assert_array_equal(
        load(pickle.dumps({"image_data": CUBE, "class_dict": rows}, protocol)), CUBE
    )


def test_an_array_as_python_2_wrote_it(load):
    data = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x04K\x01K\x01\x87cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x04\x00\x01\x80\xfftbs"
        b"U\x06labels(K\x00K\x00K\x01K\x01ls."
    )
    assert load(data)[:, 0, 0].tolist() == [0, 1, 128, 255]


def test_code_is_refused_and_not_run(load, tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match="mkdir"):
        load(pickle.dumps({"data": MakesFolder()}))
    assert not (tmp_path / "made").exists()


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps(np.array([{}, 1])), "only numbers and text"),
        (pickle.dumps([list]), "it holds a list"),
        (pickle.dumps(CUBE)[:-20], "damaged"),
        (b"", "damaged"),
    ],
    ids=range(4),
)
def test_anything_else_is_named(load, data, cause):
    with pytest.raises(UserError, match=cause):
        load(data)
