"""SST-2: the sentiment of a sentence from a film review.

    bertjax finetune --config configs/finetune/sst2.py --config.data.path=glue/SST-2

Section 4.1 of the paper: batch 32 and 3 epochs, at one of its four rates. glue.py tries all four.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults("classification", "accuracy", glue="SST-2", text="sentence", labels="0,1")
