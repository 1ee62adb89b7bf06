"""A JAX function as an ONNX file, with free sizes. Nothing here knows the encoder.

`translation.py` turns each primitive of the traced function into nodes of a `graph.py`, and `fusion.py` spots the runs
of nodes that ONNX has one operator for. `model_file.py` writes, quantises and runs the result. Only that needs the
packages of the extra `onnx`.
"""
