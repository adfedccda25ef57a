"""Make kernels refuse or miscompute, as a vendor library does on some shapes."""

from contextlib import ExitStack, contextmanager
from unittest.mock import patch

from maml.kernels import routes as kernel_routes


@contextmanager
def wrapping(wrap, routes):
    """Replace each kernel function of these routes, pieces included, by `wrap(route, function)`."""
    in_pieces = kernel_routes._in_pieces

    def wrapped_pieces(whole, piece, *rest):
        return in_pieces(whole, wrap(whole.route, piece) if whole.route in routes else piece, *rest)

    with ExitStack() as stack:
        registered = [kernel for backend in kernel_routes._BACKENDS for kernel in backend.KERNELS]
        for kernel in (*vars(kernel_routes).values(), *registered):
            if isinstance(kernel, kernel_routes.Kernel) and kernel.route in routes and kernel.run:
                stack.callback(object.__setattr__, kernel, "run", kernel.run)
                object.__setattr__(kernel, "run", wrap(kernel.route, kernel.run))
        stack.enter_context(patch.object(kernel_routes, "_in_pieces", wrapped_pieces))
        yield


@contextmanager
def refusing(text, when=lambda shape, direction: True, routes=("cudnn", "contiguous"), kind=RuntimeError):
    """Yields the refused calls, as (route, shape, direction)."""
    calls = []

    def wrap(route, function):
        def run(shape, direction, *operands):
            if when(shape, direction):
                calls.append((route, shape, direction))
                raise kind(text)
            return function(shape, direction, *operands)

        return run

    with wrapping(wrap, routes):
        yield calls
