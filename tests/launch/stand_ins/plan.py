"""Stands in for `bertjax plan --json`. It knows the same slices, the config holds the paths, and a v2-8 is full."""

import sys

from bertjax.planning import tpu_types

print("plan was asked about", sys.argv[1:], file=sys.stderr)
try:
    tpu = tpu_types.parse(sys.argv[sys.argv.index("--tpu") + 1])
except tpu_types.UnknownType as error:
    sys.exit(f"error: {error}")
with open(sys.argv[sys.argv.index("--config") + 1].split(":")[0]) as file:
    print(f'{{"paths": {file.read()}}}')
sys.exit(1 if tpu.name == "v2-8" else 0)
