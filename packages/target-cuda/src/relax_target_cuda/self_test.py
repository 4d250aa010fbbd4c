"""The self-test of `wgmma`, whose launches have not yet run on a card.

Before a process uses them on a device, it computes one product with them and again with `mma.sync`. If the
two differ, it warns and keeps to `mma.sync`.
"""

from __future__ import annotations

import functools
import warnings

import numpy as np

import relax
from relax import dtypes, op
from relax.runtime import Executable, StopFlag
from relax_target_cuda.runtime import cupy_driver
from relax_target_cuda.runtime.runner import CUDARunner

_BATCHES, _ROWS, _COLUMNS, _DEPTH = 2, 136, 264, 328
"""A little more than one tile each way, and more steps than there are stages."""


def passes(exe: Executable, device: int) -> bool:
    """Whether every form of `wgmma` that `exe` uses gives the right result on this device."""
    phases = (phase for kernel in exe.code.meta["kernels"] for phase in kernel["phases"])
    forms = sorted({phase["wgmma"] for phase in phases if phase.get("wgmma")})
    return all(agrees(device, form) for form in forms)


@functools.cache
def agrees(device: int, form: str) -> bool:
    """Whether the instruction `form`, such as "wgmma_float16<true>", gives what `mma.sync` does."""
    dtype, _, transposed = form.removeprefix("wgmma_").partition("<")
    # The instruction's own layout for `b` is along the depth, so an ordinary matrix counts as transposed.
    is_transposed = transposed == "true>"
    b_shape = (_DEPTH, _COLUMNS) if is_transposed else (_COLUMNS, _DEPTH)
    shapes = (_BATCHES, _ROWS, _DEPTH), (_BATCHES, *b_shape)
    a, b = (relax.Var(name, relax.TensorType(shape, dtype)) for name, shape in zip("ab", shapes))
    product = op.matmul(a, b if is_transposed else op.permute_dims(b, [0, 2, 1]), out_dtype="float32")
    # With one multiprocessor, even so small a product gets the largest tiles.
    exe = relax.build(relax.Function([a, b], product), "cuda -arch=sm_90 -multiprocessors=1")
    # Sums of small integers are exact in any order.
    random = np.random.default_rng(0)
    operands = tuple(random.integers(-8, 8, shape).astype(dtypes.to_numpy(dtype)) for shape in shapes)
    results = []
    for uses_hopper in (True, False):
        main = CUDARunner(exe, cupy_driver.connect(device), uses_hopper).compiled("main")
        assert main is not None
        results.append(main(StopFlag().word, operands, ()).numpy())
    if not (is_same := np.array_equal(*results)):
        warnings.warn(f"on cuda({device}), {form} differs from mma.sync, which is used instead", stacklevel=2)
    return is_same
