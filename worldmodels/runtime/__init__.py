"""Fast sampling: a plain torch function, recorded once and replayed by ONNX Runtime."""
