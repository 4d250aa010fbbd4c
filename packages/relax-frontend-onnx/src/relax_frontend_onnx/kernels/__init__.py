"""The operators that only ONNX needs. Importing them does not import onnx."""
