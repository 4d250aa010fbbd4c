"""Compiling cases for a target, and comparing what they give with their references."""

import functools

import numpy as np

import relax
from relax import plugins

CPU_TARGETS = [name for name in ("numpy", "llvm") if name in plugins.target_names()]


def compiled(function, target):
    """`function` as a Python function from arrays to a list of arrays."""
    vm = relax.VirtualMachine(relax.build(function, target=target))
    return lambda *arrays: [tensor.numpy() for tensor in as_list(vm["main"](*arrays))]


def as_list(result):
    return list(result) if isinstance(result, list | tuple) else [result]


def check(case, target, fixed=None):
    """Compile `case` once, and compare it with its reference at all its sizes, or at the `fixed` ones."""
    run, rng = compiled(case.function(fixed), target), np.random.default_rng(0)
    for sizes in [fixed] if fixed else case.sizes():
        arrays = [given.sample(rng, sizes) for given in case.inputs]
        with np.errstate(all="ignore"):
            expected = [np.asarray(value) for value in as_list(case.reference(*map(np.copy, arrays)))]
        results = run(*arrays)
        assert [(x.shape, x.dtype) for x in results] == [(x.shape, x.dtype) for x in expected], sizes
        for k, (result, wanted) in enumerate(zip(results, expected)):
            compare = np.testing.assert_array_equal
            if wanted.dtype.kind == "f":
                compare = functools.partial(
                    np.testing.assert_allclose, rtol=case.tolerance, atol=case.tolerance
                )
            compare(result, wanted, err_msg=f"result {k} at {sizes}")
