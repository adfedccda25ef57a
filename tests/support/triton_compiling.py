"""Compile Triton's launches for a GPU that is not there. Importing this skips where Triton is missing."""

import re
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import pytest

triton = pytest.importorskip("triton")

# What a block may use on the smallest cards that the kernels serve: compute capability 8.6, 8.9 and 12.0.
SMALL_SHARED_MEMORY = 99 * 1024
# CUDA's limits for the three axes of a grid.
GRID_LIMITS = (2**31 - 1, 65535, 65535)


@dataclass(eq=False)
class Build:
    """One variant of a function. It is compiled when first looked into, so counting builds is quick."""

    name: str
    #: The arguments that are compiled in, by name.
    constants: dict
    source: object = field(repr=False)
    target: object = field(repr=False)
    options: dict = field(repr=False)
    #: Of each launch.
    grids: list = field(default_factory=list)

    @cached_property
    def compiled(self):
        return triton.compile(self.source, self.target, self.options)

    @property
    def metadata(self):
        return self.compiled.metadata

    @property
    def asm(self):
        return self.compiled.asm


def products(build):
    """The operands' type in each tensor-core instruction."""
    return re.findall(r"mma(?:_async)?\.sync\S*?\.f(?:32|64)\.(tf32|bf16|f16|f64)", build.asm["ptx"])


@contextmanager
def compiling(capability):
    """Launches run nothing, and take CPU or meta tensors. Yields the list of their distinct `Build`s."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource, make_backend
    from triton.runtime.jit import JITFunction, create_function_from_signature

    if triton.knobs.runtime.interpret:
        pytest.skip("Triton's interpreter compiles nothing")
    target = GPUTarget("cuda", capability, 32)
    backend, builds, known = make_backend(target), [], {}

    def run(function, *args, grid, warmup, **kwargs):
        bind = create_function_from_signature(function.signature, function.params, backend)
        bound, specialization, options = bind(*args, **kwargs)
        key = function, str(specialization), str(options)  # What Triton's own cache goes by.
        if key not in known:
            options, *signature = function._pack_args(backend, kwargs, bound, specialization, options)
            constants = {p.name: bound[p.name] for p in function.params if p.is_constexpr}
            source = ASTSource(function, *signature)
            known[key] = Build(function.__name__, constants, source, target, options.__dict__)
            builds.append(known[key])
        known[key].grids.append(grid)
        return known[key]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(JITFunction, "run", run)
        yield builds
