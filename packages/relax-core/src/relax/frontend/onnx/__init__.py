"""The ONNX importer, which the package relax-frontend-onnx implements."""

from relax.errors import PluginError as _PluginError

try:
    from relax.frontend.onnx import backend
    from relax_frontend_onnx.model import from_onnx
except ModuleNotFoundError as error:
    if error.name not in ("relax_frontend_onnx", "onnx"):
        raise
    raise _PluginError("relax.frontend.onnx is not installed; install the 'onnx' extra") from None

__all__ = ["backend", "from_onnx"]
