"""RTE: entailment, with little training data.

    bertjax finetune --config configs/finetune/rte.py --config.data.path=glue/RTE

Section 4.1 of the paper: batch 32 and 3 epochs, at one of its four rates. glue.py tries all four.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults(
        "classification",
        "accuracy",
        glue="RTE",
        text="sentence1",
        text_pair="sentence2",
        labels="entailment,not_entailment",
    )
