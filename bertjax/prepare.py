"""Tokenises a run's corpus and reports on it, without training."""

import sys
from collections.abc import Sequence

from bertjax import config
from bertjax.data.corpus.store_writer import Share
from bertjax.errors import UserError
from bertjax.system import cli, cluster


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.config_parser("prepare", __doc__)
    cli.add_workdir(parser)
    parser.add_argument("--shard", metavar="I/N", help="only share I, from 0, of N; the shares need no coordinator")
    cluster.add_flags(parser)
    flags, overrides = cli.parse(parser, argv)
    share = None if flags.shard is None else Share.parse(flags.shard)
    if share and (flags.coordinator, flags.num_processes, flags.process_id) != (None, None, None):
        raise UserError("A --shard works alone, so leave out --coordinator, --num-processes and --process-id.")
    loaded = config.load(flags.config, overrides)

    # After the quick checks, since JAX takes seconds to load.
    from bertjax.config import pretraining
    from bertjax.pretraining import preparation

    folder = cli.workdir(flags)
    if share:
        cluster.run_alone(lambda: preparation.prepare_share(pretraining.check(loaded, folder), folder, share))
    else:
        cluster.run(flags, lambda: preparation.prepare(pretraining.check(loaded, folder), folder), trains=False)


if __name__ == "__main__":
    sys.exit(cli.run(main))
