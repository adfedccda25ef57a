"""The quality of a generator's samples, as the loop reports it."""

from itertools import chain

from torch import Tensor

from maml.data.samples import SampleSet
from maml.gan.quality import controls, distances, mode_coverage
from maml.training.job import Evaluation
from maml.training.processes import ALONE, Processes
from maml.training.randomness import stream

_FEWEST_TO_JUDGE = 8
_NOT_FINITE = "some samples are not finite. Check the generator in eval mode, or lower optimizer.lr."


def score_samples(
    data: SampleSet,
    held_out: Tensor,
    seen: Tensor,
    fake: Tensor,
    seed: int,
    *,
    with_controls: bool,
    processes: Processes = ALONE,
) -> Evaluation:
    """``seen`` is as much training data as there is ``fake``: what a perfect generator would give."""
    spoilt = controls(seen, stream(seed, "controls")) if with_controls and len(data.shape) == 3 else {}
    sets = [fake, seen, *spoilt.values()]
    # The same patches and directions for every set.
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
    warning = "" if fake.isfinite().all() else _NOT_FINITE
    return Evaluation(metrics, -metrics["swd"], summary, conditions, headline, warning=warning)
