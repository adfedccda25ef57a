import pytest
import torch
import torch.nn.functional as F

import maml
from maml import UserError
from maml.gan.pair import LOSSES, critic_loss, generator_loss


def test_wasserstein_by_hand():
    real, fake = torch.tensor([1.0, 5.0]), torch.tensor([-1.0, 0.0, 4.0])
    assert critic_loss("wasserstein", real, fake) == -2
    assert generator_loss("wasserstein", fake) == -1


@pytest.mark.parametrize("shape", [(5,), (5, 1), (5, 1, 3, 3)])
def test_non_saturating_is_cross_entropy(shape):
    real, fake = 4 * torch.randn(2, *shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    entropy, ones = F.binary_cross_entropy_with_logits, torch.ones_like(real)
    torch.testing.assert_close(
        critic_loss("non_saturating", real, fake), entropy(real, ones) + entropy(fake, 0 * ones)
    )
    torch.testing.assert_close(generator_loss("non_saturating", fake), entropy(fake, ones))


@pytest.mark.parametrize("kind", LOSSES)
def test_large_half_scores_do_not_overflow(kind):
    scores = torch.full((8,), -60000.0, dtype=torch.float16)
    with torch.autocast("cpu", torch.float16):
        assert critic_loss(kind, scores, -scores).item() == 120000
        assert generator_loss(kind, scores, -scores).dtype == torch.float32


def test_bad_input_is_named(tmp_path):
    with pytest.raises(UserError, match=r"'hinge'.*wasserstein, non_saturating"):
        maml.train(maml.compose_config(["task=gan_toy", "algorithm.loss=hinge"]), tmp_path)
    with pytest.raises(UserError, match="tuple holds none"):
        critic_loss("wasserstein", torch.ones(2), (None,))
