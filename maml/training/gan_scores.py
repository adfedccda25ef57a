"""The quality of a generator's samples, as the loop reports it."""

from torch import Tensor

from maml.data.samples import SampleSet
from maml.gan.quality import controls, distances, mode_coverage
from maml.training.job import Evaluation
from maml.training.randomness import stream

_FEWEST_TO_JUDGE = 8


def score_samples(
    data: SampleSet, held_out: Tensor, seen: Tensor, fake: Tensor, seed: int, *, with_controls: bool
) -> Evaluation:
    """``seen`` is as much training data as there is ``fake``: what a perfect generator would give."""

    def from_held_out(samples: Tensor) -> dict[str, float]:
        # The same patches and directions for every set.
        return distances(held_out, samples, stream(seed, "projections"))

    metrics = from_held_out(fake)
    metrics["swd_floor"] = from_held_out(seen)["swd"]
    summary = f"sliced Wasserstein distance {metrics['swd']:.4f} (real data {metrics['swd_floor']:.4f}"
    if with_controls and len(data.shape) == 3:
        for name, control in controls(seen, stream(seed, "controls")).items():
            metrics[f"swd_{name}"] = from_held_out(control)["swd"]
            summary += f", {name} {metrics[f'swd_{name}']:.4f}"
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
    return Evaluation(metrics, -metrics["swd"], summary, {"data": data.label, "samples": len(fake)}, headline)
