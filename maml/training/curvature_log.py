"""``trainer.curvature_every``: measure a job's curvature as it trains, and leave no mark on it."""

from collections.abc import Callable
from statistics import fmean

from maml.errors import UserError
from maml.policy.policy import scratch_copy
from maml.randomness import seeded
from maml.training.job import Job
from maml.training.landscape import (
    Effort,
    Spectrum,
    explain_overshoot,
    mean_estimate,
    measure,
    stability_figures,
)
from maml.training.storage.record import Record

# A curve needs less precision than a report does.
_EFFORT = Effort(eigenvalues=1, tolerance=1e-2, probes=32)


class CurvatureLog:
    def __init__(self, job: Job, record: Record, say: Callable[[str], None]) -> None:
        self._job, self._record, self._say = job, record, say
        # Calls under the job's own policy would bring its tuning forward, and count in its report.
        self._policy = scratch_copy(job.policy)
        self._said: set[str] = set()

    def record(self, step: int) -> None:
        try:
            spectra = self._measure()
        except (UserError, RuntimeError) as error:  # Lack of memory, say. The run is worth more than a point.
            reason = " ".join(str(error).splitlines())
            return self._say_once(
                type(error).__name__, f"step {step}: no curvature was logged, and training goes on. {reason}"
            )
        trace = mean_estimate([spectrum.trace for spectrum in spectra])
        values = {
            "top_eigenvalue": fmean(spectrum.top for spectrum in spectra),
            "trace": trace.estimate,
            "trace_standard_error": trace.standard_error,
            "converged": fmean(spectrum.converged for spectrum in spectra),
        }
        if values["converged"] < 1:
            self._say_once(
                "convergence",
                f"step {step}: the top eigenvalue did not converge, so the logged value may be too low. "
                "curvature/converged marks such points.",
            )
        if overshoot := explain_overshoot(spectra):
            self._say_once("overshoot", f"step {step}: {overshoot[0].lower()}{overshoot[1:]}")
        self._record.scalars("curvature", values | stability_figures(spectra), step)

    def _measure(self) -> list[Spectrum]:
        """From random vectors. No checkpoint holds the last ones, so a warm start would not resume."""
        job = self._job
        with seeded(job.device, job.seed, "curvature"), self._policy:
            landscapes = job.landscapes()
            effort = _EFFORT.shared_among(len(landscapes))
            return [measure(each, effort, seed=job.seed, index=i) for i, each in enumerate(landscapes)]

    def _say_once(self, topic: str, line: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            self._say(line)
