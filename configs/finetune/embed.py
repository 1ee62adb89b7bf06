"""An embedder for search, from a corpus, or from a table with the columns `query` and `positive`.

    bertjax finetune --config configs/finetune/embed.py --config.data.path=FOLDER_OR_FILE --config.init=MODEL

Two texts and a `score` work too, and so does a `teacher`. For pairs, the warm-up and the one epoch are Sentence-BERT's.
A trained embedder keeps its length, its prompts and the layers after its pooling.
A larger batch_size gives each query more negatives, and any size fits in memory. docs/embedders.md has the rest.
"""

from bertjax.task_config import defaults


def get_config():
    config = defaults("embedding")
    config.batch_size = 64
    return config
