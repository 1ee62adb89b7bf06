"""CoNLL-2003 named entities, any file with a word and its tag on each line, or texts with entities as offsets.

    bertjax finetune --config configs/finetune/conll.py --config.data.path=conll2003

Section 5.3 of the paper: a cased model with as much document context as fits. The paper does not list its rate or
epochs. Unset, they come to 5e-5 and 4 for BERT-Base on CoNLL-2003, from the grid in its appendix A.3. A smaller model
gets a higher rate, and a smaller file more epochs.
"""

from bertjax.task_config import defaults


def get_config():
    config = defaults("tagging", "f1")
    config.init = "google-bert/bert-base-cased"
    return config
