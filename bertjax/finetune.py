"""Fine-tunes a model on a task, then scores it and writes its predictions. Running it again resumes."""

import sys
from collections.abc import Sequence

from bertjax import config
from bertjax.errors import UserError
from bertjax.system import allocator, cli, cluster


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.config_parser("finetune", __doc__)
    cli.add_workdir(parser)
    cluster.add_flags(parser)
    flags, overrides = cli.parse(parser, argv)
    resolved = config.load(flags.config, overrides)
    if "task" not in resolved:
        raise UserError(f"{flags.config} is a pre-training config. Use one such as configs/finetune/classify.py.")
    allocator.keep_freed_memory()

    from bertjax.finetuning import sweeps

    cluster.run(flags, lambda: sweeps.run(resolved, cli.workdir(flags)))


if __name__ == "__main__":
    sys.exit(cli.run(main))
