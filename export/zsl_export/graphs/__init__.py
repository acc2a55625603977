"""Tracing, building and merging of portable ONNX graphs."""
