"""The libraries that a run depends on: their versions, and TensorFlow, which loads only on first use.

TensorFlow costs seconds and most of a gigabyte.
"""

import contextlib
import functools
import importlib.metadata
import os
import platform
from collections.abc import Iterator
from typing import Any

# TensorFlow and JAX each have a copy of XLA, and both read this variable.
LOG_LEVEL = "TF_CPP_MIN_LOG_LEVEL"
ERRORS_ONLY, NOTHING = "2", "3"
_LIBRARIES = (
    "bertjax jax jaxlib libtpu jax-cuda12-plugin jax-cuda13-plugin flax optax orbax-checkpoint etils numpy tensorflow"
).split()


@functools.cache
def tensorflow() -> Any:
    with _loading_quietly():
        import tensorflow as tf

        with contextlib.suppress(RuntimeError):  # Too late, if the program has already used TensorFlow itself.
            tf.config.set_visible_devices([], "GPU")  # The accelerators are JAX's.
    tf.get_logger().setLevel("ERROR")
    return tf


def installed_versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found


@contextlib.contextmanager
def _loading_quietly() -> Iterator[None]:
    """Silences TensorFlow while it loads.

    TensorFlow logs an error wherever it finds no GPU. Those of JAX's copy of XLA must still show.
    """
    if os.environ.get(LOG_LEVEL) != ERRORS_ONLY:
        yield
        return
    os.environ[LOG_LEVEL] = NOTHING
    try:
        yield
    finally:
        os.environ[LOG_LEVEL] = ERRORS_ONLY
