"""A program together with what it must compute."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from relax import dtypes, ir
from relax.driver import compile

Array: TypeAlias = NDArray[Any]

_TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 4e-3, "bfloat16": 3e-2}


@dataclass(frozen=True)
class Example:
    """Arguments of `main`, with its outputs or the error that it must raise."""

    inputs: Sequence[Array]
    outputs: Sequence[Array] = ()
    error: type[Exception] | None = None


@dataclass(frozen=True)
class Case:
    """A module and examples that one compilation of it must get right. numpy computed the outputs."""

    name: str
    mod: ir.IRModule
    examples: Sequence[Example]

    def check(self, target: Any, mod: ir.IRModule | None = None) -> None:
        """Raise an AssertionError unless `target` gets the examples right, with `mod` if that is given."""
        model = compile(self.mod if mod is None else mod, target=target)
        answers = []
        for example in self.examples:
            where = f"{self.name} on shapes {[array.shape for array in example.inputs]}"
            inputs = [array.copy() for array in example.inputs]
            answers.append((where, example, _outputs(model, inputs, example.error, where)))
            if any(given.tobytes() != kept.tobytes() for given, kept in zip(inputs, example.inputs)):
                raise AssertionError(f"{where}: the run changed an input")
        # Comparing only now also shows whether a later run wrote into the outputs of an earlier one.
        for where, example, outputs in answers:
            if len(outputs) != len(example.outputs):
                raise AssertionError(f"{where}: {len(outputs)} outputs instead of {len(example.outputs)}")
            for index, (actual, expected) in enumerate(zip(outputs, example.outputs)):
                assert_close(actual, expected, f"{where}, output {index}")

    def __str__(self) -> str:
        return self.name


def _outputs(
    model: Callable[..., Any], inputs: list[Array], error: type[Exception] | None, where: str
) -> list[Array]:
    try:
        result = model(*inputs)
    except Exception as raised:
        if error is not None and isinstance(raised, error):
            return []
        raised.add_note(where)
        raise
    if error is not None:
        raise AssertionError(f"{where}: no {error.__name__} was raised")
    return [np.asarray(output) for output in (result if isinstance(result, list | tuple) else [result])]


def assert_close(actual: Array, expected: Array, what: str = "the result") -> None:
    """Insist on the same shape and dtype, on equal integers, and on floats equal but for rounding."""
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        raise AssertionError(f"{what} is {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}")
    if not dtypes.is_float(expected.dtype.name):
        np.testing.assert_array_equal(actual, expected, err_msg=what)
        return
    tolerance, wide = _TOLERANCES[expected.dtype.name], expected.astype(np.float64)
    # Rounding errors follow the size of the terms, which the largest results stand for.
    scale = np.abs(wide[np.isfinite(wide)]).max(initial=1.0)
    np.testing.assert_allclose(actual.astype(np.float64), wide, tolerance, tolerance * scale, err_msg=what)
