"""Reading the tensors that were put into ONNX Runtime's own options, which have no method to give them back.

`SessionOptions.add_initializer` and `RunOptions.add_active_adapter` replace a model's initialisers by name.
So ONNX Runtime is given a model that has only empty initialisers of those names, and returns them all.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

from relax.errors import UnsupportedError
from relax.te import Array
from relax_frontend_onnx.session.values import element_type
from relax_frontend_onnx.wire import field

_UNREPLACED = (0,) * 8
"""The shape of the stand-ins, which no real weight has."""


def is_of_onnx_runtime(options: Any, kind: str) -> bool:
    """Whether `options` has ONNX Runtime's class `kind` itself, and not a subclass that notes what is set."""
    return type(options) is getattr(
        sys.modules.get("onnxruntime.capi.onnxruntime_pybind11_state"), kind, None
    )


def _model(dtypes: Mapping[str, str], are_inputs: bool) -> bytes:
    """The model, written by the field numbers of `onnx.proto`, since a start from the cache has no `onnx`."""
    graph = [field(2, b"echo")]
    for name, dtype in dtypes.items():
        dims, number = b"".join(field(1, size) for size in _UNREPLACED), element_type(dtype)
        initializer = dims + field(2, number) + field(8, name.encode())
        declared = field(1, name.encode()) + field(2, field(1, field(1, number)))  # a tensor of any shape
        graph += [field(5, initializer), field(11, declared) if are_inputs else b"", field(12, declared)]
    ir_version, opset = field(1, 8), field(8, field(2, 13))
    return ir_version + opset + field(7, b"".join(graph))


class Echo:
    """A session of ONNX Runtime on initialisers of these names and `dtypes`.

    With `options`, it shows their initialisers. Without, it shows the adapters of each run.
    """

    def __init__(self, dtypes: Mapping[str, str], options: Any = None) -> None:
        self._names = list(dtypes)
        theirs = sys.modules["onnxruntime.capi.onnxruntime_inference_collection"].InferenceSession
        model = _model(dtypes, are_inputs=options is None)
        if options is None:
            options = sys.modules["onnxruntime"].SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 3
        files = options.enable_profiling, options.optimized_model_filepath
        options.enable_profiling, options.optimized_model_filepath = False, ""  # it must write neither
        try:
            self._session = theirs(model, options, ["CPUExecutionProvider"], enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors have no common class
            raise UnsupportedError(f"these session options are not supported: {error}") from None
        finally:
            options.enable_profiling, options.optimized_model_filepath = files

    def replaced(self, run_options: Any = None) -> dict[str, Array]:
        """The values that the options put in the place of initialisers."""
        values = self._session.run(self._names, {}, run_options)
        return {name: value for name, value in zip(self._names, values) if value.shape != _UNREPLACED}
