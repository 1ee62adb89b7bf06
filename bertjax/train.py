"""Pre-trains BERT from raw text to a Hugging Face folder. Running it again resumes."""

import sys
from collections.abc import Sequence

from bertjax import config
from bertjax.system import cli, cluster, process

_MAIN_KEYS = """
  bertjax train --config configs/laptop.py --config.data.corpus=corpus/

configs, in configs/:
  smoke.py              a trial of under a minute, which needs no corpus
  laptop.py             a small model from your text, in about an hour on a CPU
  continue.py           a released model, trained further on your text
  base.py, large.py     the paper's two models
  modern_base.py        ModernBERT's recipe

main keys:
  data.corpus           your text: a file, a folder or a pattern
  data.vocab            a vocabulary; leave it empty to learn one from the corpus
  init                  a model to start from
  steps, batch_size, learning_rate
"""


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.config_parser("train", __doc__, _MAIN_KEYS)
    cli.add_workdir(parser)
    cluster.add_flags(parser)
    flags, overrides = cli.parse(parser, argv)
    loaded = config.load(flags.config, overrides)
    process.keep_freed_memory()

    # After the quick checks, since JAX takes seconds to load.
    from bertjax.config import pretraining
    from bertjax.pretraining import run
    from bertjax.training import workdir

    def train() -> None:
        folder = cli.workdir(flags)
        with workdir.keeping_to_its_commits(folder):
            run.pretrain(pretraining.check(loaded, folder), folder)

    cluster.run(flags, train)


if __name__ == "__main__":
    sys.exit(cli.run(main))
