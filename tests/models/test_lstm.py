import pytest
import torch

from maml import UserError
from maml.models import LSTM


def test_the_rows_of_an_image_are_its_steps():
    on_images, on_sequences = LSTM((3, 4, 5), 2, units=6, layers=2), LSTM((4, 15), 2, units=6, layers=2)
    on_sequences.load_state_dict(on_images.state_dict())
    images = torch.randn(7, 3, 4, 5)
    rows = torch.stack([images[:, :, row].flatten(1) for row in range(4)], dim=1)
    torch.testing.assert_close(on_images(images), on_sequences(rows))
    assert list(dict(on_images.named_children()))[-1] == "head"


def test_a_vector_is_a_sequence_of_one_feature():
    model, inputs = LSTM((9,), 2, units=4), torch.randn(3, 9)
    torch.testing.assert_close(model(inputs), model(inputs[:, :, None]))


def test_a_video_is_refused():
    with pytest.raises(UserError, match="sequences or images"):
        LSTM((3, 4, 5, 6), 2)
