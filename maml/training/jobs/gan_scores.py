"""How a GAN's samples are scored against held-out ones.

For pretrained features, images are rounded to bytes and resized bicubically. Above 1,000 images, KID is the
mean over 100 subsets. Precision is the share of samples within some real image's third-neighbour distance,
and recall is the same with the roles swapped. A floor is the score of as many training images.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from torch import Tensor

from maml.data.sampling.samples import SampleSet
from maml.extras import require
from maml.gan.quality import controls, distances, mode_coverage
from maml.randomness import stream
from maml.tables import text_table
from maml.training.distributed.processes import ALONE, Processes
from maml.training.job import Evaluation

MEASURES = ("kid", "fid", "precision", "recall")
#: Precision and recall look at each sample's third neighbour.
FEWEST = 4
_KID_SUBSET, _KID_SUBSETS = 1000, 100
_FEWEST_TO_JUDGE = 8
_TIMES_REAL = 100
_NOT_FINITE = "some samples are not finite. Check the generator in eval mode, or lower optimizer.lr."


class Compared(NamedTuple):
    """As many samples of each kind."""

    held_out: Tensor
    #: Training data: what a perfect generator would give.
    seen: Tensor
    fake: Tensor


def score_samples(
    data: SampleSet, compared: Compared, seed: int, with_controls: bool, processes: Processes = ALONE
) -> Evaluation:
    """By sliced Wasserstein distance."""
    held_out, seen, fake = compared
    spoilt = controls(seen, stream(seed, "controls")) if with_controls and len(data.shape) == 3 else {}
    sets = [fake, seen, *spoilt.values()]
    # Every set is measured on equal patches and directions, so that scores compare.
    own = [
        distances(held_out, sets[index], stream(seed, "projections")) for index in processes.own(len(sets))
    ]
    metrics, *others = chain(*processes.gather(own))
    metrics |= {f"swd_{name}": other["swd"] for name, other in zip(["floor", *spoilt], others, strict=True)}
    summary = f"sliced Wasserstein distance {metrics['swd']:.4f} (real data {metrics['swd_floor']:.4f}"
    summary += "".join(f", {name} {metrics[f'swd_{name}']:.4f}" for name in spoilt)
    if len(held_out) < _FEWEST_TO_JUDGE:
        summary += f"; unreliable with only {len(held_out)} held out"
    summary += ")"
    headline: tuple[str, ...] = ("swd", "swd_floor")
    if data.centres is not None:
        metrics |= mode_coverage(fake, data.centres)
        headline += ("modes_covered", "near_a_mode")
        summary += (
            f", {metrics['modes_covered']:.0f} of {metrics['modes']:.0f} modes, "
            f"{100 * metrics['near_a_mode']:.1f} % of samples near one"
        )
    conditions: dict[str, str | int] = {"data": data.label, "samples": len(fake)}
    warning = ""
    if not fake.isfinite().all():
        warning = _NOT_FINITE
    elif (largest := fake.abs().max()) > _TIMES_REAL * seen.abs().max():
        warning = f"the samples have diverged: they reach {largest:.3g}. Lower optimizer.lr."
    return Evaluation(metrics, -metrics["swd"], summary, conditions, headline, warning=warning)


def with_feature_scores(
    test: Evaluation, sets: Compared, features: Callable[[Tensor], Tensor], name: str
) -> Evaluation:
    """Adds the measures of `fidelity`. `features` takes images, and `name` says whose they are."""
    held_out, seen, fake = map(features, sets)
    ours, floor = fidelity(held_out, fake), fidelity(held_out, seen)
    rows = [
        [label, *(f"{scores[key]:.4g}" for key in MEASURES)]
        for label, scores in (("generated", ours), ("real (the floor)", floor))
    ]
    count, width = held_out.shape
    lines = [
        f"On the features of {name}, {count:,} images of each kind against {count:,} held-out ones:",
        *text_table(["", "KID", "FID", "precision", "recall"], rows).splitlines(),
        *["FID is far too high with so few images, as its floor shows. Go by KID."] * (count < width),
    ]
    return replace(
        test,
        metrics=test.metrics | ours | {f"{key}_floor": value for key, value in floor.items()},
        conditions=test.conditions | {"features": name},
        details="\n  ".join(lines),
    )


def check_installed() -> None:
    require("torch_fidelity", "fid", "Scoring with KID and FID")


def fidelity(real: Tensor, fake: Tensor) -> dict[str, float]:
    """By torch-fidelity, of rows of features on the CPU, as many of each. NaN if one is not finite."""
    from torch_fidelity.metric_fid import fid_features_to_statistics, fid_statistics_to_metric
    from torch_fidelity.metric_kid import kid_features_to_metric
    from torch_fidelity.metric_prc import prc_features_to_metric

    if not (real.isfinite().all() and fake.isfinite().all()):
        return dict.fromkeys(MEASURES, math.nan)
    real, fake, size = real.double(), fake.double(), min(len(real), _KID_SUBSET)
    subsets = 1 if size == len(real) else _KID_SUBSETS  # Or each would be the whole set.
    kid = kid_features_to_metric(fake, real, kid_subset_size=size, kid_subsets=subsets, verbose=False)
    fid = fid_statistics_to_metric(*map(fid_features_to_statistics, (fake, real)), verbose=False)
    coverage = prc_features_to_metric(fake, real, save_cpu_ram=True, prc_batch_size=2000, verbose=False)
    return {
        "kid": kid["kernel_inception_distance_mean"],
        "fid": fid["frechet_inception_distance"],
        "precision": coverage["precision"],
        "recall": coverage["recall"],
    }
