"""onnxruntime sessions, execution providers, and the encoder and head stages built on them."""
