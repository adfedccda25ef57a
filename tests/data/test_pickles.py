import collections
import io
import os
import pickle

import numpy as np
import pytest

from maml.data.io.pickles import load_plain_pickle
from maml.errors import UserError

CUBE = np.arange(24).reshape(2, 3, 4)


def load(data):
    return load_plain_pickle(io.BytesIO(data))


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_arrays_and_plain_values_come_back(protocol):
    arrays = [CUBE.astype(kind) for kind in ("u1", ">i4", "f4", "?", "U2")]
    arrays += [CUBE.T, CUBE.transpose(1, 0, 2), CUBE[:, ::2], CUBE[:0]]
    value = {
        "arrays": arrays,
        b"plain": (None, 1.5, "é", b"\xff", b"", {1}, np.int64(7)),
        "classes": collections.defaultdict(list, a=[1]),
        "ordered": collections.OrderedDict(b=CUBE),
    }
    loaded = load(pickle.dumps(value, protocol))
    np.testing.assert_equal(loaded, value)
    assert [(type(array), array.dtype) for array in loaded["arrays"]] == [
        (np.ndarray, a.dtype) for a in arrays
    ]


def test_an_array_as_python_2_wrote_it():
    data = (
        b"\x80\x02}U\x04datacnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x01K\x03\x86cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x03\x00\x80\xfftbs."
    )
    assert load(data)["data"].tolist() == [[0, 128, 255]]


def test_code_is_refused_and_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match="mkdir"):
        load(pickle.dumps({"data": MakesFolder()}))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (pickle.dumps(np.array([{}, 1])), "only numbers and text"),
        (pickle.dumps([list]), "a type or a function"),
        (pickle.dumps(CUBE)[:-20], "damaged"),
        (b"", "damaged"),
    ],
    ids=range(4),
)
def test_anything_else_is_named(data, cause):
    with pytest.raises(UserError, match=cause):
        load(data)
