"""The importers and the layers, each loaded from its plugin on first use."""

import importlib
from typing import TYPE_CHECKING, Any

from relax.frontend.params import detach_params

if TYPE_CHECKING:
    from relax.frontend import nn, onnx, torch

__all__ = ["detach_params", "nn", "onnx", "torch"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
