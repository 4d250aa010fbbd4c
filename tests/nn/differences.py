"""Gradients checked against finite differences."""

import numpy as np

import relax

STEP = 1e-6


def assert_gradients(mod, arrays, target="numpy"):
    """Compare `main_adjoint` with central differences of `main`, along a random direction of each input."""
    differentiated = relax.transform.Gradient("main")(mod)
    relax.analysis.check_well_formed(differentiated)
    vm = relax.VirtualMachine(relax.build(differentiated, target=target), relax.cpu())
    value, gradients = vm["main_adjoint"](*arrays)
    np.testing.assert_allclose(value.numpy(), vm["main"](*arrays).numpy(), rtol=1e-12, atol=1e-12)
    rng = np.random.default_rng(1)
    for k, (array, gradient) in enumerate(zip(arrays, gradients, strict=True)):
        assert (gradient.numpy().shape, gradient.numpy().dtype) == (array.shape, array.dtype)
        if array.dtype.kind == "f":
            direction = rng.standard_normal(array.shape)
            low, high = (
                vm["main"](*arrays[:k], np.asarray(array + step * direction), *arrays[k + 1 :]).numpy()
                for step in (-STEP, STEP)
            )
            slope, noise = (high - low) / (2 * STEP), 1e-7 * (1 + abs(high))
            np.testing.assert_allclose(
                np.vdot(gradient.numpy(), direction), slope, 1e-5, noise, err_msg=f"input {k}"
            )
