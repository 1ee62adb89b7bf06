"""Slice types such as v5p-128, from the table that `bertjax plan` reads too."""

import sys

from gcloud import LaunchError
from job import CHECKOUT

# The checkout need not be installed: the table and the packages above it import only the standard library.
sys.path.insert(1, str(CHECKOUT))

from bertjax.planning import tpu_types  # noqa: E402

TpuType = tpu_types.TpuType


def parse(text: str) -> TpuType:
    try:
        return tpu_types.parse(text)
    except tpu_types.UnknownType as error:
        raise LaunchError(f"--tpu: {error}") from None
