"""QNLI: whether a sentence answers a question.

    bertjax finetune --config configs/finetune/qnli.py --config.data.path=glue/QNLI

Section 4.1 of the paper: batch 32 and 3 epochs, at one of its four rates. glue.py tries all four.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults(
        "classification",
        "accuracy",
        glue="QNLI",
        text="question",
        text_pair="sentence",
        labels="entailment,not_entailment",
    )
