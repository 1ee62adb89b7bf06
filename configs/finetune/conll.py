"""CoNLL-2003 named entities, or any file with a word and its tag on each line.

    bertjax finetune --config configs/finetune/conll.py --config.data.path=conll2003

Section 5.3 of the paper: a cased model with as much document context as fits. The paper does not list its rate or
epochs; these are from the grid in its appendix A.3.
"""

from bertjax.task_config import defaults


def get_config():
    config = defaults("tagging", "f1")
    config.update(init="google-bert/bert-base-cased", learning_rate=5e-5, epochs=4.0, max_length=512)
    return config
