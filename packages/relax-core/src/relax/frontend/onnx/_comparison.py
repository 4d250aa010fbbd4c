"""What `relax check` needs of the ONNX plugin."""

from relax_frontend_onnx.comparison import Comparison, Difference, reference_runtime

__all__ = ["Comparison", "Difference", "reference_runtime"]
