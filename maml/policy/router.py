"""Choose a kernel per shape and direction, and run it."""

import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from maml.kernels import vendor
from maml.kernels.refusals import Refusal
from maml.kernels.routes import PATCHES, VECTORISED, VENDOR, kernels_for
from maml.kernels.rules import first_choice, lasting_choice
from maml.kernels.settings import Settings, read_settings
from maml.kernels.shape import ConvShape, Direction
from maml.kernels.vectorised.launch import clock
from maml.kernels.vectorised.norm import Block
from maml.policy import fallback, tuning
from maml.policy.ledger import Ledger
from maml.policy.library_call import current_call
from maml.policy.norms import NormChoices
from maml.policy.pins import Pin
from maml.policy.report import Report
from maml.policy.site import Key, Operands, Site
from maml.policy.tf32 import without_tf32
from maml.torch_private import as_one_step, listener, tf32_allowed

# One Hessian-vector product of a deep network calls a shape several times, and is still a one-off.
CALLS_BEFORE_TUNING = 20
# A shape that has taken this long need not wait for that, once a second call of the library meets it.
SECONDS_BEFORE_TUNING = 0.03
# Within a single call of the library, nothing is measured or compiled until a shape has taken this long.
SECONDS_OF_A_ONE_OFF = 1.0
# Tuning may take this long, plus this share of the time spent in kernels.
TUNING_ALLOWANCE = 2.0
TUNING_SHARE = 0.25
MOST_SITES = 2048


class Router:
    """The `Chooser` that a policy hands to the operators."""

    def __init__(self, route: str, pins: tuple[Pin, ...], deterministic: bool) -> None:
        self.route, self.pins, self.deterministic = route, pins, deterministic
        self.quiet = self._lasting = False
        self._sites: dict[Key, Site] = {}
        self._ledger = Ledger()
        self._norms = NormChoices(self._ledger, route)
        self._tuning_seconds = 0.0
        self._sites_lock, self._tuning_lock = threading.RLock(), threading.Lock()

    def convolve(
        self,
        shape: ConvShape,
        direction: Direction,
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        exact: bool = False,
    ) -> Tensor:
        if listener() is not None:
            # A call that is being compiled will recur, and a CUDA graph keeps the kernels that it finds.
            self._site(shape, direction, read_settings(shape.device)).recurs = True
            return as_one_step(self.convolve, shape, direction, a, b, bias, exact)
        if exact:
            return without_tf32(partial(self.convolve, shape, direction, a, b, bias))
        site = self._site(shape, direction, read_settings(shape.device))
        kernel, reason = site.kernel, site.reason
        if kernel.obstacle and (obstacle := kernel.obstacle(a, b, bias)):
            kernel, reason = PATCHES if site.forced else first_choice(shape, direction)[0], obstacle
        start = clock()
        try:
            result = kernel.run(shape, direction, a, b, bias)
        except Exception as error:
            refusal = fallback.refused(site, kernel, error)
            if refusal is None:
                raise
            if site.forced:
                raise fallback.forced_failure(site, refusal) from error
        else:
            self._ledger.count(site, kernel, reason, clock() - start, fallback=site.fallback)
            if not site.settled and kernel is site.kernel and self._is_due(site):
                return self._tune(site, Operands(a, b, bias), result)
            return result
        return self._fall_back(site, Operands(a, b, bias), refusal)

    def gradients(
        self, shape: ConvShape, y: Tensor, x: Tensor, w: Tensor, exact: bool = False
    ) -> tuple[Tensor, Tensor]:
        # On a GPU the host is the limit, and the vendor library gives both in one call.
        if not y.is_cpu:
            settings = read_settings(shape.device)
            sites = (
                self._site(shape, "input_gradient", settings),
                self._site(shape, "weight_gradient", settings),
            )
            if listener() is not None:
                sites[0].recurs = sites[1].recurs = True
                return as_one_step(self.gradients, shape, y, x, w, exact)
            if exact:
                return without_tf32(partial(self.gradients, shape, y, x, w))
            if all(site.kernel is VENDOR and (site.settled or not self._is_due(site)) for site in sites):
                start = clock()
                # The calls below meet a refusal again, and know what to do.
                with suppress(RuntimeError):
                    results = vendor.both_gradients(shape, y, x, w)
                    seconds = (clock() - start) / 2
                    for site in sites:
                        self._ledger.count(site, VENDOR, site.reason, seconds, fallback=site.fallback)
                    return results
        dx = self.convolve(shape, "input_gradient", y, w, None)
        return dx, self.convolve(shape, "weight_gradient", x, y, None)

    def vectorises(self, block: Block, trial: Callable[[bool], Tensor], *operands: Tensor) -> bool:
        return self._norms.vectorises(block, trial, operands, self.deterministic)

    def note(self, subject: str, remark: str, *, warn: bool = False) -> None:
        self._ledger.note(subject, remark)
        if warn:
            self._warn_once((subject, remark), f"{subject}: {remark}")

    def expect_recurrence(self) -> None:
        """Without a clock, only this can tell that compiling will pay."""
        if self.deterministic and self.route == "auto":
            self._lasting = True
            self._norms.follow(VECTORISED)

    def notice_flags(self) -> None:
        """Matrix products pass no router, so their precision is read as a policy is entered."""
        if torch.cuda.is_initialized() and tf32_allowed("matmul"):
            self._ledger.tf32 = True

    def report(self) -> Report:
        return self._ledger.report(self.route, self.sites())

    def sites(self) -> list[Site]:
        with self._sites_lock:
            return list(self._sites.values())

    def adopt(self, sites: Iterable[Site]) -> None:
        """Take over what a plan has learnt, where no pin or forced route rules."""
        for site in sites:
            if not self._new_site(site.key).forced:
                site.settled |= self.deterministic or site.key.settings.deterministic
                self._norms.follow(self._keep(site).kernel)

    def _warn_once(self, topic: object, message: str) -> None:
        if not self.quiet:
            self._ledger.warn_once(topic, message)

    def _site(self, shape: ConvShape, direction: Direction, settings: Settings) -> Site:
        # A plain tuple equals the key, and is quicker to make.
        known = self._sites.get((shape, direction, settings))  # type: ignore[call-overload]
        return known or self._keep(self._new_site(Key(shape, direction, settings)))

    def _new_site(self, key: Key) -> Site:
        shape, direction, settings = key
        pin = next((pin for pin in self.pins if pin.matches(shape, direction)), None)
        if pin is None and self.route == "auto":
            kernel, rule = (lasting_choice if self._lasting else first_choice)(shape, direction)
            return Site(key, kernel, f"rule: {rule}", settled=self.deterministic or settings.deterministic)
        route, reason = (self.route, "forced") if pin is None else (pin.route, "pinned")
        kernel = next(kernel for kernel in kernels_for(shape, direction) if kernel.route == route)
        return Site(key, kernel, reason, forced=True, settled=True)

    def _keep(self, site: Site) -> Site:
        with self._sites_lock:
            if len(self._sites) >= MOST_SITES:
                # Drop the older half of what was seldom called first, so that a stream of new shapes
                # does not push out the ones that recur.
                by_worth = sorted(
                    self._sites.values(), key=lambda old: bool(old.milliseconds or old.calls > 8)
                )
                for old in by_worth[: MOST_SITES // 2]:
                    del self._sites[old.key]
            return self._sites.setdefault(site.key, site)

    def _is_due(self, site: Site) -> bool:
        if site.recurs or (call := current_call()) is None:
            due = site.recurs or site.calls >= CALLS_BEFORE_TUNING
        elif call is site.met_in:
            due = site.calls >= CALLS_BEFORE_TUNING and site.seconds >= SECONDS_OF_A_ONE_OFF
        else:
            # Once compiling has paid for one shape, the others need not wait.
            worth_it = site.seconds >= SECONDS_BEFORE_TUNING or self._norms.are_candidates
            due = worth_it or site.calls >= CALLS_BEFORE_TUNING
        return due and site.calls >= site.tune_at

    def _tune(self, site: Site, operands: Operands, result: Tensor) -> Tensor:
        affordable = self._tuning_seconds <= TUNING_ALLOWANCE + TUNING_SHARE * self._ledger.kernel_seconds
        if not (
            affordable and tuning.can_measure(site.key.shape, result) and self._tuning_lock.acquire(False)
        ):
            return result
        start = clock()
        try:
            site.settled = True
            found = tuning.tune(site, operands, result)
        finally:
            self._tuning_seconds += clock() - start
            self._tuning_lock.release()
        self._norms.follow(site.kernel)
        subject = f"{site.key.direction} of {site.key.shape}"
        for name, fault in found.dropped.items():
            self.note(subject, f"dropped the {name} kernel, as {fault}", warn=True)
        for name, cause in found.failed.items():
            self.note(subject, f"not fully measured, as {name} failed: {cause}")
        return found.result

    def _fall_back(self, site: Site, operands: Operands, first: fallback.Refused) -> Tensor:
        shape, direction, _ = site.key
        start = clock()
        kernel, result, refusals = fallback.next_that_runs(site, operands, first)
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


class ExactRouter:
    """A router's `Chooser` for calls in which float32 means float32.

    Operators keep it for their backward passes, and a compiled call keeps the argument that it adds.
    """

    def __init__(self, router: Router) -> None:
        self._router, self.vectorises, self.note = router, router.vectorises, router.note

    def convolve(
        self, shape: ConvShape, direction: Direction, a: Tensor, b: Tensor, bias: Tensor | None
    ) -> Tensor:
        return self._router.convolve(shape, direction, a, b, bias, shape.may_round)

    def gradients(self, shape: ConvShape, y: Tensor, x: Tensor, w: Tensor) -> tuple[Tensor, Tensor]:
        return self._router.gradients(shape, y, x, w, shape.may_round)
