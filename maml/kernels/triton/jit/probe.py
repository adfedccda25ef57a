"""The smallest kernel, which shows whether Triton can build and launch on this machine."""

import triton
import triton.language as tl


@triton.jit
def store_one(out: tl.tensor) -> None:
    tl.store(out, 1.0)
