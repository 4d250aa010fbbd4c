"""Tensors in a GPU's memory. They do no arithmetic, and so need none of cupy's kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from relax.errors import OutOfMemoryError, ShapeError
from relax.te import Array
from relax_target_cuda.runtime.driver import Driver, Memory

if TYPE_CHECKING:
    from relax_target_cuda.runtime.checks import Outcome

DLPACK_CUDA, DLPACK_MANAGED = 2, 13
"""DLPack's numbers for the kinds of memory that kernels can read."""
_MAX_BYTES = 1 << 62
"""A larger tensor is refused here, since its size would overflow in the allocator."""


class DeviceTensor:
    """A dense tensor that starts where `data` does. One that `is_borrowed` lies in a caller's own memory.

    While it has an `outcome`, nobody has looked whether the run that wrote it met a bad index.
    """

    __slots__ = ("data", "driver", "dtype", "is_borrowed", "outcome", "shape")

    def __init__(
        self,
        driver: Driver,
        data: Memory,
        shape: Sequence[int],
        dtype: np.dtype[Any],
        outcome: Outcome | None = None,
        is_borrowed: bool = False,
    ) -> None:
        self.driver, self.data, self.shape, self.dtype = driver, data, tuple(shape), dtype
        self.outcome, self.is_borrowed = outcome, is_borrowed

    @staticmethod
    def empty(driver: Driver, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceTensor:
        """To be called inside `Driver.exclusive`."""
        size = math.prod(shape) * dtype.itemsize
        if size > _MAX_BYTES:
            raise OutOfMemoryError(f"a {dtype} tensor of shape {tuple(shape)} does not fit in memory")
        return DeviceTensor(driver, driver.allocate(size), shape, dtype)

    @staticmethod
    def uploaded(driver: Driver, array: Array) -> DeviceTensor:
        """To be called inside `Driver.exclusive`."""
        tensor = DeviceTensor.empty(driver, array.shape, array.dtype)
        tensor._write(array)
        return tensor

    def raise_any_failure(self) -> None:
        """Raise the failure of the run that wrote this tensor, if it had one."""
        if (outcome := self.outcome) is not None:
            outcome.require()
            self.outcome = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def _write(self, array: Array) -> None:
        if array.size:
            self.driver.write(self.data.ptr, np.ascontiguousarray(array))

    def numpy(self) -> Array:
        self.raise_any_failure()
        array = np.empty(self.shape, self.dtype)
        if array.size:
            with self.driver.exclusive():
                self.driver.read(array, self.data.ptr)
        return array

    def reshape(self, shape: Sequence[int]) -> DeviceTensor:
        if math.prod(shape) != self.size:
            raise ShapeError(f"a tensor of the shape {self.shape} cannot be seen as one of {tuple(shape)}")
        return DeviceTensor(self.driver, self.data, shape, self.dtype, self.outcome)

    def copy(self) -> DeviceTensor:
        with self.driver.exclusive([self]):
            twin = DeviceTensor.empty(self.driver, self.shape, self.dtype)
            if size := self.nbytes:
                self.driver.copy_rows(twin.data.ptr, size, self.data.ptr, size, size, 1)
        twin.outcome = self.outcome
        return twin

    def __setitem__(self, key: Any, value: DeviceTensor) -> None:
        """For Python callbacks, whose values come from the host anyway."""
        array = self.numpy()
        array[key] = value.numpy()
        with self.driver.exclusive():
            self._write(array)

    def __dlpack__(self, **options: Any) -> Any:
        self.raise_any_failure()
        with self.driver.exclusive():
            return self.driver.lend(self.data, self.shape, self.dtype, options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CUDA, self.driver.index
