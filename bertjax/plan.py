"""Says whether a pre-training run fits a TPU slice, and what it will take. It needs no network and no corpus."""

import json
import os
import sys
from collections.abc import Sequence

from bertjax import config
from bertjax.planning import ASSUMED_MFU
from bertjax.system import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.config_parser("plan", __doc__)
    parser.add_argument("--tpu", required=True, metavar="TYPE", help="a slice, such as v4-128 or v5e-64")
    parser.add_argument("--compile", action="store_true", help="also compile each phase's step with the TPU compiler")
    parser.add_argument(
        "--mfu", type=float, default=ASSUMED_MFU, help="the share of peak that the hours assume (%(default)s)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print the paths that the run uses; the plan goes to stderr"
    )
    cli.add_workdir(parser)
    flags, overrides = cli.parse(parser, argv)
    if "huggingface_hub" not in sys.modules:  # It reads this as it loads.
        os.environ["HF_HUB_OFFLINE"] = "1"
    loaded = config.load(flags.config, overrides)

    import jax

    from bertjax.config import pretraining
    from bertjax.planning import preflight

    jax.config.update("jax_platforms", "cpu")  # A plan must not take the accelerators of the machine it runs on.
    settings = pretraining.check(loaded)
    stream = sys.stderr if flags.json else sys.stdout
    preflight.plan(
        settings,
        flags.tpu,
        cli.workdir(flags),
        flags.mfu,
        flags.compile,
        lambda line: print(line, file=stream, flush=True),
    )
    if flags.json:
        print(json.dumps({"paths": preflight.paths(settings)}))


if __name__ == "__main__":
    sys.exit(cli.run(main))
