"""Shows one or more runs or sweeps, finished or not, on a self-contained HTML page."""

import argparse
import logging
import os
import sys
from collections.abc import Sequence

from bertjax.system import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="bertjax report", description=__doc__)
    parser.add_argument("workdirs", nargs="+", metavar="WORKDIR")
    parser.add_argument("--output", metavar="FILE", help="default: report.html in the first workdir")
    parser.add_argument("--data", metavar="PATH", help="where a fine-tuned run's data.path is now, if it has moved")
    parser.add_argument("--baseline", metavar="MODEL", help="a model to compare a pre-training run with")
    cli.add_task_file(parser)
    flags = parser.parse_args(argv)
    output = flags.output or os.path.join(flags.workdirs[0], "report.html")

    import jax

    from bertjax import reporting

    jax.config.update("jax_platforms", "cpu")  # The run may still be using the accelerators.
    if flags.config:
        from bertjax import config

        config.load(flags.config)
    reporting.write(flags.workdirs, output, flags.data, flags.baseline)
    logging.getLogger("bertjax").info("Wrote %s.", output)


if __name__ == "__main__":
    sys.exit(cli.run(main))
