import gzip
import hashlib
import io
import pickle
import struct
import tarfile

import numpy as np
import pytest
import torch
from torchvision.datasets import CIFAR10

from maml import UserError
from maml.data import load_cifar10, load_fashion_mnist
from maml.data.sets import cifar10, fashion_mnist

pytestmark = [pytest.mark.usefixtures("cache"), pytest.mark.filterwarnings("error:Could not write the cache")]

GREY = np.random.RandomState(0).randint(256, size=(36, 1, 28, 28), dtype=np.uint8)
COLOUR = np.random.RandomState(0).randint(256, size=(36, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(36, dtype=np.uint8) % 10
PUBLISHED = (fashion_mnist.URL, cifar10.URL)


def idx(array):
    return struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape) + array.tobytes()


IDX = dict(
    zip(fashion_mnist.MD5, map(idx, (GREY[:30, 0], LABELS[:30], GREY[30:, 0], LABELS[30:])), strict=True)
)
GZIPPED = {f"{name}.gz": gzip.compress(data) for name, data in IDX.items()}
NAMES = [*(f"data_batch_{number}" for number in range(1, 6)), "test_batch"]
BATCHES = list(zip(NAMES, COLOUR.reshape(6, 6, -1), LABELS.reshape(6, 6), strict=True))
PICKLED = {
    name: pickle.dumps({"data": data, "labels": labels.tolist()}, 2) for name, data, labels in BATCHES
} | {"batches.meta": pickle.dumps({"label_names": cifar10.CLASSES})}
BINARY = {f"{name}.bin": np.column_stack([labels, data]).tobytes() for name, data, labels in BATCHES}


@pytest.fixture(autouse=True)
def _small_batches_pass_for_the_published_ones(monkeypatch):
    sums = [[name, hashlib.md5(data).hexdigest()] for name, data in PICKLED.items()]
    monkeypatch.setattr("torchvision.datasets.CIFAR10.train_list", sums[:5])
    monkeypatch.setattr("torchvision.datasets.CIFAR10.test_list", sums[5:6])
    monkeypatch.setitem(CIFAR10.meta, "md5", sums[6][1])


def tar(files):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as archive:
        for name, data in reversed(files.items()):
            member = tarfile.TarInfo(f"cifar-10-batches/{name}")
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, data in files.items():
        (folder / name).write_bytes(data)
    return folder


def assert_holds(samples, images):
    assert (samples.shape, len(samples.classes)) == (images.shape[1:], 10)
    for split, rows in [
        (samples.train, range(27)),
        (samples.validation, range(27, 30)),
        (samples.test, range(30, 36)),
    ]:
        inputs, labels = split.sample(split.size, torch.Generator())
        pixels = ((inputs + 1) * 127.5).round().byte().numpy()
        found = sorted(zip(map(bytes, pixels), labels.tolist(), strict=True))
        assert found == sorted((bytes(images[row]), LABELS[row]) for row in rows)


def test_addresses_sums_and_classes_are_torchvisions():
    datasets = pytest.importorskip("torchvision.datasets")
    assert datasets.FashionMNIST.mirrors == [f"{PUBLISHED[0]}/"]
    assert datasets.FashionMNIST.resources == [(f"{name}.gz", md5) for name, md5 in fashion_mnist.MD5.items()]
    assert datasets.FashionMNIST.classes == list(fashion_mnist.CLASSES)
    assert datasets.CIFAR10.url == f"{PUBLISHED[1]}/cifar-10-python.tar.gz"
    assert datasets.CIFAR10.tgz_md5 == cifar10.MD5


@pytest.mark.parametrize(
    ("folder", "files"),
    [
        ("", GZIPPED),
        ("FashionMNIST/raw", IDX),
        ("fashion-mnist", {n.replace("-idx", ".idx"): IDX[n] for n in IDX}),
    ],
)
def test_fashion_mnist_in_each_layout(tmp_path, folder, files, caplog):
    write(tmp_path / folder, files)
    assert_holds(load_fashion_mnist(tmp_path), GREY)
    assert "differs from the published" in caplog.text


def test_debians_copy_serves_only_where_no_root_is_given(tmp_path, monkeypatch):
    write(fashion_mnist.DEBIAN_FOLDER, GZIPPED)
    monkeypatch.setenv("MAML_DATA", str(tmp_path))
    assert_holds(load_fashion_mnist(), GREY)
    with pytest.raises(UserError, match="no complete copy"):
        load_fashion_mnist(tmp_path)


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("train-images", GZIPPED["train-images-idx3-ubyte.gz"][:-9], "Compressed file ended"),
        ("train-images", IDX["train-images-idx3-ubyte"], "Not a gzipped file"),
        ("t10k-images", gzip.compress(IDX["t10k-images-idx3-ubyte"][:-1]), "is invalid for input"),
        ("t10k-labels", b"", "damaged"),
        ("t10k-labels", gzip.compress(idx(LABELS[:5])), "for each image"),
        ("t10k-labels", gzip.compress(idx(LABELS[:6] + 20)), "from 0 to 9"),
        ("train-labels", gzip.compress(idx(np.uint8([5, 0, 4, 1, 9, 2, 1, 3, 1, 4] * 3))), "MNIST's digits"),
    ],
    ids=range(7),
)
def test_a_wrong_idx_file_is_named(tmp_path, name, data, cause):
    write(tmp_path, {key: data if key.startswith(name) else whole for key, whole in GZIPPED.items()})
    with pytest.raises(UserError, match=cause):
        load_fashion_mnist(tmp_path)


@pytest.mark.parametrize(
    ("folder", "files"),
    [
        ("cifar-10-batches-py", PICKLED),
        ("cifar10/cifar-10-batches-bin", BINARY),
        ("", {"cifar-10-python.tar.gz": tar(PICKLED)}),
        ("", {"cifar-10-binary.tar.gz": tar(BINARY)}),
    ],
)
def test_cifar10_in_each_layout(tmp_path, folder, files):
    inner = write(tmp_path / folder, files)
    assert_holds(load_cifar10(tmp_path), COLOUR)
    assert_holds(load_cifar10(inner if folder else inner / next(iter(files))), COLOUR)
    assert {path.name for path in inner.iterdir()} - {"cache"} == set(files)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (PICKLED | {"test_batch": PICKLED["data_batch_1"]}, "corrupted"),
        (BINARY | {"test_batch.bin": bytes(5000)}, "damaged"),
        (BINARY | {"test_batch.bin": b"\xff" * 3073}, "from 0 to 9"),
        ({"cifar-10-python.tar.gz": tar(PICKLED)[:50_000]}, "damaged"),
        ({"cifar-10-binary.tar.gz": tar(BINARY)[:-4]}, "damaged"),
        ({"cifar-10-python.tar.gz": tar({"test_batch": PICKLED["test_batch"]})}, "not found"),
    ],
)
def test_a_wrong_batch_is_named(tmp_path, files, cause):
    with pytest.raises(UserError, match=cause):
        load_cifar10(write(tmp_path, files))


@pytest.mark.parametrize(
    ("load", "files", "images"), [(load_fashion_mnist, IDX, GREY), (load_cifar10, BINARY, COLOUR)]
)
def test_another_size(tmp_path, load, files, images):
    samples = load(write(tmp_path, files), size=64)
    assert samples.shape == (images.shape[1], 64, 64)
    means = (samples.test.sample(6, torch.Generator())[0].mean((1, 2, 3)) + 1) * 127.5
    np.testing.assert_allclose(sorted(means), sorted(images[30:].mean((1, 2, 3))), atol=1)


@pytest.mark.parametrize("read_only", [False, True])
def test_downloads_once(tmp_path, cache, server, monkeypatch, read_only):
    served = GZIPPED | {"cifar-10-python.tar.gz": tar(PICKLED)}
    server.files.update({f"/{name}": data for name, data in served.items()})
    sums = {name: hashlib.md5(data).hexdigest() for name, data in served.items()}
    monkeypatch.setattr(fashion_mnist, "MD5", {name: sums[f"{name}.gz"] for name in IDX})
    monkeypatch.setattr(cifar10, "MD5", sums["cifar-10-python.tar.gz"])
    for module in (fashion_mnist, cifar10):
        monkeypatch.setattr(module, "URL", server.url)
    root = write(tmp_path / "root", {})
    monkeypatch.setattr("os.access", lambda path, mode: not (read_only and path == root))
    for _ in range(2):
        assert_holds(load_fashion_mnist(root), GREY)
        assert_holds(load_cifar10(root), COLOUR)
    assert sorted(server.requests) == sorted(server.files)
    assert {path.name for path in (cache if read_only else root).rglob("*.gz")} == set(served)


@pytest.mark.parametrize(
    ("load", "file"), [(load_fashion_mnist, "t10k-labels"), (load_cifar10, "python.tar.gz")]
)
def test_no_network_and_no_copy_says_what_to_put_where(tmp_path, load, file):
    with pytest.raises(UserError, match="refused") as caught:
        load(tmp_path)
    advice = str(caught.value).partition("Try again")[2]
    assert file in advice
    assert str(tmp_path) in advice
    assert {path.suffix for path in tmp_path.rglob("*") if path.is_file()} <= {".lock"}
