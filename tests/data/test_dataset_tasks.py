import io
import random
from collections import UserList

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import Subset, TensorDataset

from maml import UserError
from maml.data import tasks_from_dataset

# Item i is in class i % 8, and every input tells i.
LABELS = torch.arange(32) % 8
TOKENS = torch.arange(32)[:, None].repeat(1, 5)
BYTES = torch.arange(32, dtype=torch.uint8).view(32, 1, 1, 1).repeat(1, 3, 6, 6)


def load(data, **options):
    return tasks_from_dataset(data, **{"ways": 2, "shots": 1, "queries": 2, **options})


def draw(tasks, split="train", seed=0):
    return getattr(tasks, split).sample(40, torch.Generator().manual_seed(seed))


def classes(tasks):
    return [
        set((draw(tasks, split).query[0] % 8).unique().tolist()) for split in ("train", "validation", "test")
    ]


@pytest.mark.parametrize(
    "data",
    [
        (TOKENS.numpy().astype(np.uint16), LABELS.tolist()),
        (TOKENS.to(torch.uint8), LABELS[:, None].float()),
        (TOKENS.tolist(), [str(label) for label in LABELS.tolist()]),
        TensorDataset(TOKENS.int(), LABELS),
        Subset(TensorDataset(TOKENS, LABELS), range(32)),
        [{"input": tokens, "label": label} for tokens, label in zip(TOKENS, LABELS, strict=True)],
    ],
)
def test_tokens_stay_integers_in_every_form(data):
    tasks = load(data)
    inputs, labels = draw(tasks).query
    assert (inputs.dtype, tasks.input_shape, tasks.image_format) == (torch.int64, (5,), None)
    assert torch.equal(inputs, draw(load((TOKENS, LABELS))).query[0])
    assert torch.equal(inputs[:, :, 0] % 8, (draw(tasks).support[0][:, :, 0] % 8).gather(1, labels))
    assert sorted(number for split in classes(tasks) for number in split) == list(range(8))


@pytest.mark.parametrize("size", [None, 4])
@pytest.mark.parametrize(
    "inputs",
    [BYTES, BYTES.permute(0, 2, 3, 1).numpy(), [Image.fromarray(x.permute(1, 2, 0).numpy()) for x in BYTES]],
)
def test_images_are_scaled_as_a_new_file_would_be(inputs, size):
    tasks = load((inputs, LABELS), size=size)
    drawn = draw(tasks).query[0][0, 0]
    file = io.BytesIO()
    Image.new("RGB", (6, 6), (round(255 * drawn.max().item()),) * 3).save(file, "PNG")
    assert 0 < drawn.max() < 32 / 255
    assert torch.equal(drawn, tasks.image_format.read(file.getvalue()))


def test_floats_keep_their_shape_and_values():
    series = torch.randn(32, 7, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(0)) * 100
    tasks = load((series, LABELS))
    assert (tasks.input_shape, tasks.image_format) == ((7, 3), None)
    assert torch.isin(draw(tasks).query[0], series.float()).all()


def test_given_splits_are_kept_and_classes_go_by_name():
    def part(numbers):
        data = UserList((TOKENS[i], numbers.index(i % 8)) for i in range(32) if i % 8 in numbers)
        data.classes = [f"class {number}" for number in numbers]
        return data

    tasks = load(part([0, 1, 2]), validation=part([3, 4]), test=part([5, 6, 7]))
    assert classes(tasks) == [{0, 1, 2}, {3, 4}, {5, 6, 7}]
    with pytest.raises(UserError, match="class 2: train and test"):
        load(part([0, 1, 2]), test=part([2, 3]))


class Noisy:
    def __init__(self, targets):
        self.targets, self.reads = targets, 0

    def __len__(self):
        return 800

    def __getitem__(self, index):
        self.reads += 1
        return torch.tensor([index, torch.rand(()), random.random(), np.random.rand()]), index % 8


@pytest.mark.parametrize("right", [True, False])
def test_targets_spare_reading_every_item_only_if_they_are_right(right):
    data = Noisy([index % 8 if right else index // 100 for index in range(800)])
    tasks = load(data)
    assert (data.reads < 50) == right
    first, second = (draw(tasks).query[0][..., 0].view(-1, 2) % 8).T
    assert torch.equal(first, second)


def test_the_generator_alone_decides_random_transforms():
    state = torch.get_rng_state(), random.getstate()
    tasks = load(Noisy(None))
    assert torch.equal(draw(tasks).query[0], draw(tasks).query[0])
    assert not torch.equal(draw(tasks).query[0][..., 1:], draw(tasks, seed=1).query[0][..., 1:])
    assert torch.equal(state[0], torch.get_rng_state())
    assert state[1] == random.getstate()


@pytest.mark.parametrize(
    ("data", "options", "cause"),
    [
        ((TOKENS, LABELS[:5]), {}, "32 inputs and 5 labels"),
        ((TOKENS, LABELS / 3), {}, "Item 1 .* one whole number or a name"),
        (list(TOKENS), {}, "Item 0 .* no label"),
        (iter([]), {}, "needs __len__"),
        (([[1] * (1 + i % 2 + i // 8) for i in range(32)], LABELS), {}, "pad sequences"),
        ((TOKENS / (TOKENS < 16), LABELS), {}, "NaN or infinity"),
        ((TOKENS, LABELS), {"size": 4}, "size applies to PIL images"),
        ((TOKENS, LABELS), {"shots": 3}, "8 of the 8 classes"),
        ((TOKENS, LABELS), {"ways": 5}, "need 10 classes.*lower ways to 4"),
        ((TOKENS, LABELS), {"ways": 3, "split_ways": 2}, "only 2 classes.*split_ways"),
    ],
)
def test_a_fault_is_named(data, options, cause):
    with pytest.raises(UserError, match=cause):
        draw(load(data, **options))


@pytest.mark.parametrize("form", ["arrays", "tuples", "dicts"])
@pytest.mark.parametrize(("offset", "ways"), [(0.5, 5), (0.0, 1)])
def test_regression_keeps_each_target_with_its_input_and_each_task_apart(form, offset, ways):
    rows = torch.arange(60.0)
    arrays = rows[:, None], 2 * rows + offset, [f"task {int(row) // 6}" for row in rows]
    data = {
        "arrays": arrays,
        "tuples": list(zip(*arrays, strict=True)),
        "dicts": [{"x": x, "y": y, "task": task} for x, y, task in zip(*arrays, strict=True)],
    }[form]
    tasks = tasks_from_dataset(data, ways=ways, shots=2, queries=3)
    assert (tasks.classification, tasks.outputs) == (False, 1)
    assert not set(tasks.train.names) & set(tasks.test.names)
    drawn = tasks.train.sample(8, torch.Generator())
    x, y = (torch.cat(parts, 1) for parts in zip(drawn.support, drawn.query, strict=True))
    assert torch.equal(y, 2 * x + offset)
    assert (x // 6 == x[:, :1] // 6).all()


def test_float_targets_need_a_task():
    with pytest.raises(UserError, match="each item must name its task"):
        tasks_from_dataset((torch.randn(60, 2), torch.rand(60)), ways=5, shots=1, queries=1)


@pytest.mark.parametrize("form", ["columns", "pairs", "dicts"])
def test_a_dict_of_inputs_stays_together(form):
    rows = torch.arange(60)
    columns = {"ids": rows[:, None].expand(-1, 3), "scale": rows / 2}
    inputs = [{key: column[row] for key, column in columns.items()} for row in range(60)]
    data = {
        "columns": (columns, rows % 10),
        "pairs": list(zip(inputs, rows % 10, strict=True)),
        "dicts": [one | {"label": row % 10} for row, one in enumerate(inputs)],
    }[form]
    x, labels = (
        tasks_from_dataset(data, ways=2, shots=2, queries=1).train.sample(4, torch.Generator()).support
    )
    assert (x["ids"].shape, x["ids"].dtype, labels[0].tolist()) == ((4, 4, 3), torch.int64, [0, 0, 1, 1])
    assert torch.equal(x["ids"][..., :1] / 2, x["scale"])
