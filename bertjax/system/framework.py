"""TensorFlow, loaded on first use: it costs seconds and most of a gigabyte, and only `tf.data` is wanted."""

import contextlib
import functools
from typing import Any


@functools.cache
def tensorflow() -> Any:
    import tensorflow as tf

    with contextlib.suppress(RuntimeError):  # Too late, if the program has already used TensorFlow itself.
        tf.config.set_visible_devices([], "GPU")  # The accelerators are JAX's.
    tf.get_logger().setLevel("ERROR")
    return tf
