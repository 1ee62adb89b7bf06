"""Tokenises a run's corpus and reports on it, without training."""

import sys
from collections.abc import Sequence

from bertjax import config
from bertjax.system import cli, cluster


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.config_parser("prepare", __doc__)
    cli.add_workdir(parser)
    cluster.add_flags(parser)
    flags, overrides = cli.parse(parser, argv)
    loaded = config.load(flags.config, overrides)

    # After the quick checks, since JAX takes seconds to load.
    from bertjax.config import pretraining
    from bertjax.pretraining import preparation

    settings = pretraining.check(loaded)
    cluster.run(flags, lambda: preparation.prepare(settings, cli.workdir(flags)))


if __name__ == "__main__":
    sys.exit(cli.run(main))
