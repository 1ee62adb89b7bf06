"""Says whether a pre-training run fits a TPU slice or some GPUs, and what it will cost, with no network or corpus."""

import argparse
import json
import os
import re
import sys
from collections.abc import Sequence

from bertjax import config
from bertjax.planning import ASSUMED_MFU
from bertjax.system import cli

_MULTIPLES = {"K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.config_parser("plan", __doc__)
    hardware = parser.add_mutually_exclusive_group(required=True)
    hardware.add_argument("--tpu", metavar="TYPE", help="a slice, such as v4-128 or v5e-64")
    hardware.add_argument("--gpu", metavar="TYPE", help="a card and how many, such as h100-8 or a100-80gb-1")
    parser.add_argument("--price", type=float, metavar="P", help="of one chip for one hour, in your own currency")
    parser.add_argument("--budget", type=float, metavar="B", help="suggest the largest run that costs at most this")
    parser.add_argument(
        "--tokens", type=_count, metavar="N", help="the corpus's size, such as 3e9 or 500M; suggest a run that suits it"
    )
    parser.add_argument("--compile", action="store_true", help="also compile each phase's step for that hardware")
    parser.add_argument(
        "--mfu", type=float, default=ASSUMED_MFU, help="the share of peak that the hours assume (%(default)s)"
    )
    parser.add_argument(
        "--json", action="store_true", help="print the run's paths and main figures; the plan goes to stderr"
    )
    cli.add_workdir(parser)
    flags, overrides = cli.parse(parser, argv)
    if "huggingface_hub" not in sys.modules:  # It reads this as it loads.
        os.environ["HF_HUB_OFFLINE"] = "1"
    loaded = config.load(flags.config, overrides)

    import jax

    from bertjax.config import pretraining
    from bertjax.planning import preflight
    from bertjax.planning.machines import describe_gpus, describe_slice

    jax.config.update("jax_platforms", "cpu")  # A plan must not take the accelerators of the machine it runs on.
    settings = pretraining.check(loaded)
    stream = sys.stderr if flags.json else sys.stdout
    machines = describe_slice(flags.tpu) if flags.gpu is None else describe_gpus(flags.gpu)
    request = preflight.PlanRequest(
        machines, cli.workdir(flags), flags.mfu, flags.compile, flags.price, flags.budget, flags.tokens
    )
    figures = preflight.plan(settings, request, lambda line: print(line, file=stream, flush=True))
    if flags.json:
        print(json.dumps({"paths": preflight.paths(settings), "trackers": settings.run.trackers, **figures}))


def _count(text: str) -> float:
    digits = re.sub(r",(?=\d{3}(?:,|$))", "", text)  # In 1,5B the comma is a decimal one, and is refused.
    letter = digits[-1:].upper()
    try:
        return float(digits[:-1]) * _MULTIPLES[letter] if letter in _MULTIPLES else float(digits)
    except ValueError:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens, such as 3e9, 500M or 3B") from None


if __name__ == "__main__":
    sys.exit(cli.run(main))
