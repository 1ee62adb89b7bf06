"""WNLI: Winograd schemas as entailment. The paper leaves it out, as no model beat the majority class.

    bertjax finetune --config configs/finetune/wnli.py --config.data.path=glue/WNLI

Section 4.1 of the paper: batch 32 and 3 epochs, at one of its four rates. glue.py tries all four.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults("classification", "accuracy", glue="WNLI", text="sentence1", text_pair="sentence2", labels="0,1")
