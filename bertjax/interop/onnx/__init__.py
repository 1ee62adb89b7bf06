"""A JAX function as an ONNX file, with free sizes. Nothing here knows the encoder.

`translation.py` turns each primitive of the traced function into nodes of a `graph.py`. `model_file.py` writes,
quantises and runs the result, and only that needs the packages of the extra `onnx`.
"""
