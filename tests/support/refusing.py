"""Make kernels refuse or miscompute, as a vendor library does on some shapes, and see which ones run.

`routes` holds names of routes, or of kernels as a plan spells them. `when` takes a shape and a direction.
"""

from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

from maml.kernels import patches
from maml.kernels import routes as kernel_routes


def always(shape, direction):
    return True


def is_norm(shape, direction):
    return str(shape).startswith("batch_norm")


@contextmanager
def wrapping(wrap, routes):
    """Replace each kernel function of these routes, pieces included, by `wrap(route, function)`."""
    in_pieces = kernel_routes._in_pieces

    def is_meant(kernel):
        return kernel.route in routes or kernel.name in routes

    def wrapped_pieces(whole, piece, *rest):
        return in_pieces(whole, wrap(whole.route, piece) if is_meant(whole) else piece, *rest)

    with ExitStack() as stack:
        registered = [kernel for backend in kernel_routes._BACKENDS for kernel in backend.KERNELS]
        for kernel in (*vars(kernel_routes).values(), *registered):
            if isinstance(kernel, kernel_routes.Kernel) and is_meant(kernel) and kernel.run:
                stack.callback(object.__setattr__, kernel, "run", kernel.run)
                object.__setattr__(kernel, "run", wrap(kernel.route, kernel.run))
        stack.enter_context(patch.object(kernel_routes, "_in_pieces", wrapped_pieces))
        yield


@contextmanager
def watching(routes, when=always, before=lambda: None, spoil=lambda result: result):
    """Yields the calls, as (route, shape, direction). Each runs `before`, and has its result spoilt."""
    calls = []

    def wrap(route, function):
        def run(shape, direction, *operands):
            if not when(shape, direction):
                return function(shape, direction, *operands)
            calls.append((route, shape, direction))
            before()
            return spoil(function(shape, direction, *operands))

        return run

    with wrapping(wrap, routes):
        yield calls


def refusing(text, when=always, routes=("cudnn", "contiguous"), kind=RuntimeError):
    """Yields the refused calls, as (route, shape, direction)."""

    def refuse():
        raise kind(text)

    return watching(routes, when, refuse)


@contextmanager
def new_backend():
    """The only back end has one convolution kernel, "new", which needs comparison as Triton's does.

    Yields its state: `spoil` changes each result, `words` name it in the report, `runs` counts its calls,
    and `operand` is the last call's first.
    """
    state = SimpleNamespace(spoil=lambda result: result, words="New", runs=0, operand=None)

    def run(shape, direction, *operands):
        state.runs, state.operand = state.runs + 1, operands[0]
        return state.spoil(patches.convolve(shape, direction, *operands))

    kernel = kernel_routes.Kernel(
        "new",
        "native",
        run,
        describe=lambda shape: state.words,
        takes=lambda shape: str(shape).startswith("conv"),
        compiled=True,
        obstacle=lambda *tensors: None,
        rule=lambda shape, direction: "it is new",
        needs_comparison=True,
    )
    with patch.object(kernel_routes, "_BACKENDS", [SimpleNamespace(KERNELS=[kernel])]):
        yield state
