"""The clock and the limits by which a policy chooses kernels, so that tests need not know its insides."""

from collections import Counter
from contextlib import contextmanager
from math import inf
from unittest.mock import patch

import maml
from maml.policy import comparison, router, tuning
from maml.policy.policy import for_a_run
from tests.support.conv_case import KERNEL_ROUTES
from tests.support.refusing import always, watching

#: Outside the library's functions, this call of a shape is the first on the kernel that was measured fastest.
RECURS = router.CALLS_BEFORE_TUNING + 1


def tuning_time(seconds):
    """A policy may spend so long on measuring, however long its kernels have run."""
    return patch.multiple(router, TUNING_ALLOWANCE=seconds, TUNING_SHARE=0.0)


def room_for(count):
    """A policy remembers so many pairs of a shape and a direction."""
    return patch.object(router, "MOST_SITES", count)


def trusted_kernels():
    """No kernel is compared before its first use."""
    return patch.object(comparison, "fault_of", lambda *args: None)


def deterministic_run():
    """The policy that `maml train` makes for a deterministic run."""
    return for_a_run(maml.Policy(deterministic=True))


@contextmanager
def racing(winner, when=always, lead=0.2):
    """A clock on which all takes a second, less `lead` for each run of the route or kernel `winner`.

    No real time counts: a shape is measured once a second call of the library meets it, or it `RECURS`.
    Yields the kernels' runs, as (route, shape, direction).
    """
    now = 0.0

    def advance(seconds):
        nonlocal now
        now += seconds
        return now

    with (
        patch.object(tuning, "perf_counter", lambda: advance(1)),
        patch.multiple(router, SECONDS_BEFORE_TUNING=0, SECONDS_OF_A_ONE_OFF=inf),
        tuning_time(inf),
        watching([winner], when, lambda: advance(-lead)),
        watching(KERNEL_ROUTES) as runs,
    ):
        yield runs


def by_route(runs):
    return Counter(route for route, _, _ in runs)
