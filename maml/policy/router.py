"""Choose a kernel per shape and direction, and run it."""

import threading
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from maml.kernels.comparison import Undecided, misalignment
from maml.kernels.kernel import Kernel, clock
from maml.kernels.refusals import Refusal
from maml.kernels.routes import PLAIN, VENDOR, kernels_for
from maml.kernels.rules import first_choice, lasting_choice
from maml.kernels.settings import Settings, read_settings
from maml.kernels.shape import AttentionShape, ConvShape, Direction, Shape
from maml.ops.attention.formula import is_long
from maml.ops.context import Call
from maml.policy import comparison, fallback, tuning
from maml.policy.ledger import Ledger
from maml.policy.library_call import current_call
from maml.policy.pins import Pin
from maml.policy.report import Report
from maml.policy.site import Key, Site
from maml.torch_private import precision, recording_mode, untraced

# One Hessian-vector product of a deep network calls a shape several times, and is still a one-off.
CALLS_BEFORE_TUNING = 20
# A shape that has taken this long is measured sooner, once a second library call meets it.
SECONDS_BEFORE_TUNING = 0.03
# Within a single call of the library, nothing is measured or compiled until a shape has taken this long.
# One kernel takes seconds to compile, and loading Numba and comparing large results take hundreds of MB.
SECONDS_OF_A_ONE_OFF = 5.0
# Tuning may take this long, plus this share of the time spent in kernels.
TUNING_ALLOWANCE = 2.0
TUNING_SHARE = 0.25
MOST_SITES = 2048
# Between two calls that the router sees and times, a site launches this many, if they are this brief.
_UNWATCHED_LAUNCHES = 63
_BRIEF_SECONDS = 1e-3


class Router:
    """A policy's sites, each with its kernel."""

    def __init__(self, route: str, pins: tuple[Pin, ...], deterministic: bool) -> None:
        self.route, self.pins, self.deterministic = route, pins, deterministic
        self.quiet = self._lasting = False
        self._sites: dict[Key, Site] = {}
        self._ledger = Ledger()
        # Whether some compiled kernel has been worth its compiler, so that others need not wait for proof.
        self._compiling_pays = False
        self._tuning_seconds = 0.0
        self._sites_lock, self._tuning_lock = threading.RLock(), threading.Lock()

    def site(self, shape: Shape, direction: Direction, settings: Settings) -> Site:
        # A plain tuple equals the key, and is quicker to make.
        known = self._sites.get((shape, direction, settings))  # type: ignore[call-overload]
        return known or self._keep(self._new_site(Key(shape, direction, settings)))

    def convolve(self, site: Site, call: Call) -> Tensor:
        """Run one call of a convolution, and then tune its site or let it launch some calls unwatched."""
        site.launch_limit, start = 0, clock()
        kernel, result = self._run(site, call)
        if kernel is not site.kernel:
            return result
        if self._should_tune(site):
            return self._tune(site, call, result)  # type: ignore[no-any-return]
        self._allow_launches(site, clock() - start)
        return result

    def may_share_a_call(self, *sites: Site) -> bool:
        """Whether one call of the vendor library may serve these sites. Tuning needs a call for each."""
        if any(site.kernel is not VENDOR or self._should_tune(site) for site in sites):
            return False
        for site in sites:
            _look_at_the_device(site)
        return True

    def count_shared_call(self, *sites: Site, seconds: float) -> None:
        for site in sites:
            self._ledger.count(site, VENDOR, site.reason, seconds / len(sites), fallback=site.fallback)
            self._allow_launches(site, seconds)

    def _allow_launches(self, site: Site, seconds: float) -> None:
        # A site whose tuning has been put off waits with it until the router next sees a call.
        waits = site.calls >= CALLS_BEFORE_TUNING and not site.recurs
        # A kernel with an `obstacle` must be asked about each call's tensors.
        if (site.settled or waits) and seconds < _BRIEF_SECONDS and not site.kernel.obstacle:
            site.launch_limit = site.launches + _UNWATCHED_LAUNCHES

    def may_fuse(self, device: torch.device) -> bool:
        # Until compiling has paid elsewhere, nothing shows that a fused kernel would repay it.
        pays = self._compiling_pays or (
            recording_mode() is not None and not (self.deterministic or read_settings(device).deterministic)
        )
        return self.route == "native" or (self.route == "auto" and pays)

    def fuse(self, shape: Shape, call: Call) -> Tensor:
        if not self.may_fuse(shape.device) or kernels_for(shape) == [PLAIN]:
            return call.run(PLAIN)
        return self.choose_and_run(shape, "forward", call)

    def choose_and_run(self, shape: Shape, direction: Direction, call: Call) -> Tensor:
        """Run a call of any operator but a convolution. Only flags for matrix products bear on those."""
        replayed, dtype = recording_mode() is not None, shape.dtype if shape.may_round else None
        site = self.site(shape, direction, read_settings(shape.device, dtype, True, replayed))
        site.recurs |= replayed
        # Before the call, as one that is being compiled must do the same work the next time.
        if not site.settled and self._is_due(site) and not call.obstacle(kernels_for(shape)[0]):
            with untraced():
                self._tune(site, call, None)
        return self._run(site, call)[1]

    def note(self, subject: str, remark: str, *, warn: bool = False, advice: str | None = None) -> None:
        self._ledger.note(subject, remark, "" if warn and advice is None else advice)
        if warn:
            self._warn_once((subject, remark), f"{subject}: {remark}")

    def expect_recurrence(self) -> None:
        """Say that calls will recur. A deterministic policy, which times nothing, then compiles kernels."""
        if self.deterministic and self.route == "auto":
            self._lasting = self._compiling_pays = True

    def notice_flags(self) -> None:
        """Matrix products pass no router, so their precision is read as a policy is entered."""
        if torch.cuda.is_initialized() and precision("matmul") == "tf32":
            self._ledger.tf32 = True

    def report(self) -> Report:
        return self._ledger.report(self.route, self.sites())

    def sites(self) -> list[Site]:
        with self._sites_lock:
            return list(self._sites.values())

    def adopt(self, sites: Iterable[Site]) -> None:
        """Take over what a plan has learnt, where no pin or forced route rules."""
        for site in sites:
            if self.route == "auto" and not self._new_site(site.key).forced:
                site.settled |= self.deterministic or site.key.settings.deterministic
                self._compiling_pays |= self._keep(site).kernel.compiled

    def _run(self, site: Site, call: Call) -> tuple[Kernel | None, Tensor]:
        """The call's result, after the kernel that gave it, or None if that was a fallback."""
        kernel, reason = site.kernel, site.reason
        _look_at_the_device(site)
        if kernel.obstacle and (obstacle := self._obstacle(site, call, kernel)):
            kernel, reason = _stand_in(site), obstacle
        start = clock()
        try:
            result = call.run(kernel)
        except Exception as error:
            refusal = fallback.refused(site, kernel, error)
            if refusal is None:
                raise
            if site.forced:
                raise fallback.forced_failure(site, refusal) from error
        else:
            self._ledger.count(site, kernel, reason, clock() - start, fallback=site.fallback)
            return kernel, result
        return None, self._fall_back(site, call, refusal)

    def _obstacle(self, site: Site, call: Call, kernel: Kernel) -> str | None:
        """Why the kernel may not run this call. One that fails its comparison before use is dropped."""
        if (obstacle := call.obstacle(kernel)) or not kernel.needs_comparison:
            return obstacle
        # A compiler makes other code for another precision, which `describe` names, or another layout.
        layouts = (None if t is None else (t.stride(), misalignment(t) > 0) for t in call.operands)
        variant = kernel.name, kernel.describe(site.key.shape), *layouts
        if variant in site.compared:
            return None
        if site.calls < site.compare_at:
            return f"the {kernel.name} kernel has not been compared yet"
        try:
            with untraced():
                fault = comparison.fault_of(kernel, site, call)
        except Undecided as reason:
            site.compare_at = 2 * site.calls  # A try may have run out of memory, which is slow.
            return f"the {kernel.name} kernel could not be compared first, as {reason}"
        if fault is None:
            site.compared.add(variant)
            return None
        site.excluded[kernel.name] = f"it {fault.words}"
        if site.kernel is kernel:
            site.kernel, site.reason = _stand_in(site), f"the {kernel.name} kernel was dropped"
        self._warn_of_dropped(site, kernel.name, site.excluded[kernel.name])
        return f"the {kernel.name} kernel was dropped"

    def _warn_of_dropped(self, site: Site, name: str, fault: str) -> None:
        self.note(
            f"{site.key.direction} of {site.key.shape}", f"dropped the {name} kernel, as {fault}", warn=True
        )

    def _warn_once(self, topic: object, message: str) -> None:
        if not self.quiet:
            self._ledger.warn_once(topic, message)

    def _new_site(self, key: Key) -> Site:
        shape, direction, settings = key
        pins = self.pins if isinstance(shape, ConvShape) else ()
        pin = next((pin for pin in pins if pin.matches(shape, direction)), None)  # type: ignore[arg-type]
        if isinstance(shape, AttentionShape) and self.route != "native":
            return self._attention_site(key, shape)
        if pin is None and self.route == "auto":
            untimed = self.deterministic or settings.deterministic
            # A fused kernel gets a site only once compiling pays.
            lasts = self._lasting or (untimed and not isinstance(shape, ConvShape))
            kernel, rule = (lasting_choice if lasts else first_choice)(shape, direction)
            return Site(key, kernel, f"rule: {rule}", settled=untimed)
        route, reason = (self.route, "forced") if pin is None else (pin.route, "pinned")
        kernel = next(kernel for kernel in kernels_for(shape) if kernel.route == route)
        return Site(key, kernel, reason, forced=True, settled=True)

    def _attention_site(self, key: Key, shape: AttentionShape) -> Site:
        kernel = kernels_for(shape)[0]
        if kernel is PLAIN or self.route != "auto":
            return Site(key, PLAIN, "rule: no other kernel applies", settled=True)
        if is_long(shape.queries, shape.keys):
            return Site(key, kernel, "rule: a long sequence repays compiling", settled=True)
        kernel, rule = (lasting_choice if self._lasting else first_choice)(shape, key.direction)
        return Site(key, kernel, f"rule: {rule}", settled=self.deterministic or key.settings.deterministic)

    def _keep(self, site: Site) -> Site:
        """Remember `site`, unless another thread has just added one for its key."""
        with self._sites_lock:
            if len(self._sites) >= MOST_SITES:
                # Drop the older half of what was seldom called first, so that a stream of new shapes
                # does not push out the ones that recur.
                by_worth = sorted(
                    self._sites.values(), key=lambda old: bool(old.milliseconds or old.calls > 8)
                )
                for old in by_worth[: MOST_SITES // 2]:
                    del self._sites[old.key]
                    old.launch_limit = 0
                    self._ledger.catch_up(old)
            return self._sites.setdefault(site.key, site)

    def _is_due(self, site: Site) -> bool:
        """Whether the site has recurred enough for measuring its kernels to pay."""
        if site.recurs or (call := current_call()) is None:
            due = site.recurs or site.calls >= CALLS_BEFORE_TUNING
        elif call is site.met_in:
            due = site.calls >= CALLS_BEFORE_TUNING and site.seconds >= SECONDS_OF_A_ONE_OFF
        else:
            worth_it = site.seconds >= SECONDS_BEFORE_TUNING or self._compiling_pays
            due = worth_it or site.calls >= CALLS_BEFORE_TUNING
        return due and site.calls >= site.tune_at

    def _should_tune(self, site: Site) -> bool:
        if site.settled or not self._is_due(site):
            return False
        if site.recurs and site.key.shape.device.type == "cuda":  # A CUDA graph keeps its kernels for good.
            return True
        return self._tuning_seconds <= TUNING_ALLOWANCE + TUNING_SHARE * self._ledger.kernel_seconds

    def _tune(self, site: Site, call: Call, result: Any) -> Any:
        """Measure the site's kernels. Returns `result`, or another kernel's if that one proves wrong."""
        if not (tuning.can_measure(call) and self._tuning_lock.acquire(False)):
            return result
        start = clock()
        try:
            site.settled = True
            found = tuning.tune(site, call, result, partial(self._obstacle, site, call))
        finally:
            self._tuning_seconds += clock() - start
            self._tuning_lock.release()
        self._compiling_pays |= site.kernel.compiled
        subject = f"{site.key.direction} of {site.key.shape}"
        for name, fault in found.dropped.items():
            self._warn_of_dropped(site, name, fault)
        for name, cause in found.failed.items():
            self.note(subject, f"not fully measured, as {name} failed: {cause}")
        return found.result

    def _fall_back(self, site: Site, call: Call, first: fallback.Refused) -> Tensor:
        shape, direction, _ = site.key
        start = clock()
        kernel, result, refusals = fallback.next_that_runs(
            site, call, first, partial(self._obstacle, site, call)
        )
        reason = f"fallback: {first.kernel.route} refused ({first.kind.value})"
        if first.kind is Refusal.UNSUPPORTED:
            # The next in line that may work another time, even if it lacked memory just now.
            site.kernel = next((r.kernel for r in refusals if r.kind is not Refusal.UNSUPPORTED), kernel)
            site.reason, site.fallback = reason, True
        self._ledger.count(site, kernel, reason, clock() - start, fallback=True)
        self._warn_once(
            shape,
            f"The {first.kernel.route} route refused the {direction} of {shape}, so the {kernel.route} route "
            f"({kernel.describe(shape)}) ran it. The result is the same. It said: {first.text}",
        )
        return result


def _look_at_the_device(site: Site) -> None:
    if site.key.settings.eager and not site.settled:
        site.looks += 1
        site.idle_looks += tuning.is_idle(site.key.shape.device)


def _stand_in(site: Site) -> Kernel:
    """The kernel for a call that the site's compiled one cannot take."""
    shape, direction, _ = site.key
    return kernels_for(shape)[-1] if site.forced else first_choice(shape, direction)[0]
