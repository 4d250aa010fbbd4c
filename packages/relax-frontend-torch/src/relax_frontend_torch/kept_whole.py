"""Keeping PyTorch from decomposing resizes and recurrent layers while it traces.

It has Python kernels that do so before a backend's table of decompositions is consulted. The pieces of a
resize are slower, and differ from eager mode where a scale leaves a size as it was. A recurrent layer is
unrolled, which fixes its length. So those kernels are swapped out for the time of a trace.
"""

import functools
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._decomp.decompositions import upsample_compute_output_size

_RESIZES = (
    *(f"{name}{rank}d" for name in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
)
_RECURRENT = ("lstm", "gru", "rnn_tanh", "rnn_relu")
_EARLY_KEYS = (DispatchKey.Autograd, DispatchKey.CompositeImplicitAutograd)
"""The dispatch keys under which those kernels are registered."""

_patching = threading.RLock()


def _with_sizes(resize: Any, x: torch.Tensor, sizes: Sequence[int] | None, *rest: Any) -> Any:
    """The overload "vec" in terms of the default one, which takes the sizes and then each scale."""
    *options, scales = rest
    sizes = upsample_compute_output_size(x.size(), sizes, scales)
    return resize(x, sizes, *options, *(scales or [None] * len(sizes)))


@torch.library.custom_op("relax::unknown_values", mutates_args=())  # type: ignore[untyped-decorator]
def _unknown_values(like: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
    """A tensor of `shape` that stands for a layer's result while a model is traced.

    It has no converter, so a trace that recorded it in place of the layer is refused.
    """
    raise NotImplementedError("this operator stands for a result while a model is traced")


_unknown_values.register_fake(lambda like, shape: like.new_empty(shape))


def _recurrent_results(x: torch.Tensor, state: Any, *options: Any) -> tuple[torch.Tensor, ...]:
    """Tensors with the shapes of a recurrent layer's output and last state, found with no loop."""
    *_, bidirectional, _batch_first = options
    parts = [state] if isinstance(state, torch.Tensor) else state  # an LSTM has two
    features = parts[0].shape[2] * (2 if bidirectional else 1)
    shapes = [(*x.shape[:2], features), *(part.shape for part in parts)]
    return tuple(_unknown_values(x, shape) for shape in shapes)


@contextmanager
def _with_kernel(overload: Any, kernel: Any, keys: Sequence[Any] = _EARLY_KEYS) -> Iterator[None]:
    """Within the block, `overload` has `kernel` for `keys`, and no other early kernel."""
    with _patching, patch.dict(overload.py_kernels):
        for key in _EARLY_KEYS:
            overload.py_kernels.pop(key, None)
        overload.py_kernels.update(dict.fromkeys(keys, kernel))
        overload._dispatch_cache.clear()
        try:
            yield
        finally:
            overload._dispatch_cache.clear()


@contextmanager
def whole_resizes() -> Iterator[None]:
    """Within the block, a trace records each resize as one operator."""
    with ExitStack() as stack:
        for packet in (getattr(torch.ops.aten, name) for name in _RESIZES):
            stack.enter_context(_with_kernel(packet.default, None, keys=()))
            stack.enter_context(_with_kernel(packet.vec, functools.partial(_with_sizes, packet.default)))
        yield


def _dropout(x: torch.Tensor, rate: float, train: bool) -> torch.Tensor:
    return torch.native_dropout(x, rate, train)[0] if train and rate else x


def idle_dropout_as_its_input() -> AbstractContextManager[None]:
    """Within the block, a dropout that drops nothing gives its very input, as in eager mode.

    PyTorch's tracing kernel gives a copy, so that a write into the result would not reach the input.
    """
    return _with_kernel(torch.ops.aten.dropout.default, _dropout)


@contextmanager
def whole_recurrent_layers() -> Iterator[None]:
    """Within the block, `torch.export` records each recurrent layer as one operator.

    It records a layer first and then runs its kernel only to learn the shapes, so a stand-in will do.
    """
    with ExitStack() as stack:
        for overload in (getattr(torch.ops.aten, name).input for name in _RECURRENT):
            stack.enter_context(_with_kernel(overload, _recurrent_results, _EARLY_KEYS[1:]))
            # A second trace looks the shapes up here.
            stack.callback(decomposition_table.__setitem__, overload, decomposition_table[overload])
            decomposition_table[overload] = _recurrent_results
        yield
