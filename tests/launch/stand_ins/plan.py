"""Stands in for `bertjax plan --json`. The config file holds the paths, and nothing fits on a v2-8."""

import sys

print("plan was asked about", sys.argv[1:], file=sys.stderr)
with open(sys.argv[sys.argv.index("--config") + 1].split(":")[0]) as file:
    print(f'{{"paths": {file.read()}}}')
sys.exit(1 if "v2-8" in sys.argv else 0)
