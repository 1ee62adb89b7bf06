"""Tries this machine, or all the hosts of a slice, in a few minutes. It leaves an existing run untouched."""

import argparse
import os
import sys
from collections.abc import Sequence

from bertjax import checking
from bertjax.checking.results import CheckRequest, missing_package
from bertjax.errors import UserError
from bertjax.system import cli, cluster, process


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="bertjax check",
        description=__doc__,
        epilog="Set any config key with --config.KEY=VALUE, for example --config.batch_size=512.",
        allow_abbrev=False,
    )
    parser.add_argument("--config", metavar="FILE", help="also try this config's step and input")
    cli.add_workdir(parser)
    parser.add_argument("--output", metavar="FILE", help="write the results as JSON, fit for a bug report")
    cluster.add_flags(parser)
    flags, overrides = cli.parse(parser, argv)
    if overrides and not flags.config:
        raise UserError("--config.KEY=VALUE changes a config. Name one with --config FILE.")
    process.keep_freed_memory()
    checking.check(_request(flags, overrides), flags)


def _request(flags: argparse.Namespace, overrides: dict[str, str]) -> CheckRequest:
    if not flags.config:
        workdir = flags.workdir or os.environ.get("BERTJAX_WORKDIR")
        return CheckRequest(workdir, flags.output, why_no_settings="No --config was given.")
    workdir = cli.workdir(flags)
    try:  # Imported here, so that the devices can be checked where only JAX, Flax and Optax are installed.
        from bertjax import config
        from bertjax.config import pretraining
    except ModuleNotFoundError as error:
        return CheckRequest(workdir, flags.output, why_no_settings=missing_package(error).detail)
    loaded = config.load(flags.config, overrides)
    if "phases" not in loaded:
        reason = "This is a fine-tuning config, and only pre-training's step and input can be tried."
        return CheckRequest(workdir, flags.output, loaded.attention, why_no_settings=reason)
    return CheckRequest(workdir, flags.output, loaded.attention, pretraining.check(loaded))


if __name__ == "__main__":
    sys.exit(cli.run(main))
