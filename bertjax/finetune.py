"""Fine-tunes a model on a task, then scores it and writes its predictions. Running it again resumes."""

import sys
from collections.abc import Sequence

from bertjax import config
from bertjax.system import cli, cluster, process

_MAIN_KEYS = """
  bertjax finetune --config configs/finetune/classify.py --config.init=MODEL --config.data.path=reviews.csv

configs, in configs/finetune/:
  classify.py           a class, several labels or a score, for a text or a pair
  conll.py              a tag for each word, or entities by their offsets
  squad1.py, squad2.py  answers in a passage
  swag.py               multiple choice
  embed.py, rerank.py   an embedder or a reranker, for search; embed.py needs only documents
  glue.py               the paper's GLUE protocol

main keys:
  init                  the model to start from: a Hugging Face name, a folder or a workdir
  data.path             a labelled file, or a folder with train, dev and test files
  data.text, data.text_pair, data.label    the names of its columns
  learning_rate, epochs, max_length        classify.py and conll.py work these out unless you set them
  teacher, data.unlabelled                 a fine-tuned model to learn from, and more texts for it to label
  batch_size, keep_best, task.multi_label, task.long_text
"""


def main(argv: Sequence[str] | None = None) -> None:
    parser = cli.config_parser("finetune", __doc__, _MAIN_KEYS)
    cli.add_workdir(parser)
    cluster.add_flags(parser)
    flags, overrides = cli.parse(parser, argv)
    resolved = config.load(flags.config, overrides)
    process.keep_freed_memory()

    from bertjax.config import defaults, finetuning
    from bertjax.finetuning import sweeps
    from bertjax.training import workdir

    def finetune() -> None:
        folder = cli.workdir(flags)
        with workdir.keeping_to_its_commits(folder):
            sweeps.run(finetuning.check(defaults.with_tables_saved(resolved, folder), flags.config, folder), folder)

    cluster.run(flags, finetune)


if __name__ == "__main__":
    sys.exit(cli.run(main))
