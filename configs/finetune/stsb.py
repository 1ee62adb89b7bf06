"""STS-B: how similar two sentences are, from 0 to 5.

    bertjax finetune --config configs/finetune/stsb.py --config.data.path=glue/STS-B

Section 4.1 of the paper: batch 32 and 3 epochs, at one of its four rates. glue.py tries all four.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults(
        "classification",
        "spearman",
        glue="STS-B",
        text="sentence1",
        text_pair="sentence2",
        label="score,label",
        labels="score",
    )
