"""Prediction, and export for others to predict with.

`model.py` has the public `Model`, and `command.py` reads and writes the `predict` command's files. What a model can be
asked for, the values of `predict --task`, are its *modes*: `pretrained.py` and `embedding.py` have those of any model,
and `fine_tuned.py` makes one of each task. `loaded.py` is what they share. They compute through `network.py`, which
hands the pure functions of `forwards.py` to `runner.py`. `export.py` is what `convert` does, and `onnx_export.py` turns
those same functions into an ONNX file. Only that, `network.py`, `forwards.py` and `runner.py` import JAX.
"""
