"""KID, FID, precision and recall of two sets of features, by torch-fidelity."""

import math

from torch import Tensor

from maml.extras import require

MEASURES = ("kid", "fid", "precision", "recall")
#: Precision and recall look at each sample's third neighbour.
FEWEST = 4
_KID_SUBSET, _KID_SUBSETS = 1000, 100


def check_installed() -> None:
    require("torch_fidelity", "fid", "Scoring with KID and FID")


def fidelity(real: Tensor, fake: Tensor) -> dict[str, float]:
    """Of rows of features on the CPU, as many of each. All are NaN if one is not finite."""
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
