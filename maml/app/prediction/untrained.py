"""Label images with a pretrained backbone and no training."""

from pathlib import Path

import torch
from torch import Tensor, nn

from maml.app.prediction.classifier import EXAMPLES, Classifier, Predictions, number_labels
from maml.app.prediction.discriminant import DiscriminantHead, left_out_labels
from maml.app.prediction.files import read_queries, read_support
from maml.app.prediction.scores import encode
from maml.data.io.images import ImageFormat
from maml.errors import UserError
from maml.models.backbone import Backbone

_WORST_NAMED = 3


class FrozenBackbone:
    """A backbone's features with a linear head, which is fitted to a support folder."""

    def __init__(self, id: str, device: torch.device, batch_size: int) -> None:
        self._source, self._device, self._batch_size = Backbone.find(id), device, batch_size
        self.image_format = ImageFormat(self._source.preprocessing.size, 3)
        self._network = self._source.load().to(device)

    def predict(self, support: Path, query: Path) -> tuple[Predictions, str]:
        """Also a line on how far to trust them."""
        # First, so that a bad query is named before the wait.
        queries, paths = read_queries(query, self.image_format)
        classifier, trust = self.fit(support)
        logits = encode(classifier.module, queries, self._device, self._batch_size, "Predicting")
        return Predictions(classifier.classes, logits.softmax(dim=1), paths), trust

    def fit(self, support: Path) -> tuple[Classifier, str]:
        images, labels = read_support(support, self.image_format)
        features = encode(self._network, images, self._device, self._batch_size, "Reading the examples")
        if not features.isfinite().all():
            raise UserError(f"The backbone {self._source.id} gives features that are not finite.")
        classes, targets = number_labels(labels)
        module = nn.Sequential(self._network, DiscriminantHead(features, targets).to(self._device)).eval()
        trust = describe_left_out(left_out_labels(features, targets), targets, classes)
        return Classifier(module, classes, self.image_format, images[:EXAMPLES]), trust


def describe_left_out(found: Tensor, targets: Tensor, classes: list[str]) -> str:
    """``found`` is what ``left_out_labels`` gives."""
    counts = targets[found >= 0].bincount(minlength=len(classes))
    right = targets[found == targets].bincount(minlength=len(classes))
    if not (total := int(counts.sum())):
        return "No label has two examples, so the accuracy cannot be estimated."
    hits, single = int(right.sum()), int((targets.bincount() == 1).sum())
    line = f"Leave-one-out accuracy: {100 * hits / total:.1f} % ({hits:,} of {total:,} examples"
    # Large classes would hide a small one that fails.
    if abs((even := float((right / counts).nanmean())) - hits / total) > 0.01:
        line += f"; {100 * even:.1f} % if each label counts the same"
    line += f"; {single:,} label{'s have' if single > 1 else ' has'} only one)" if single else ")"
    tried = [place for place in range(len(classes)) if right[place] < counts[place]]
    worst = sorted(tried, key=lambda place: float(right[place] / counts[place]))[:_WORST_NAMED]
    weakest = ", ".join(f"{classes[place]} ({int(right[place])} of {int(counts[place])})" for place in worst)
    return f"{line}\n  Weakest: {weakest}" if worst else line
