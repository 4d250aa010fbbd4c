"""Relax behind the interface of `onnx.backend`."""

from relax_frontend_onnx.backend import Backend, is_compatible, prepare, run_model, run_node, supports_device

__all__ = ["Backend", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]
