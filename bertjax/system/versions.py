"""The versions of what a run depends on, for its config.json and for bug reports."""

import contextlib
import importlib.metadata
import platform

_LIBRARIES = (
    "bertjax jax jaxlib libtpu jax-cuda12-plugin jax-cuda13-plugin flax optax orbax-checkpoint etils numpy tensorflow"
).split()


def installed() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in _LIBRARIES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[library] = importlib.metadata.version(library)
    return found
