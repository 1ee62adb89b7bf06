"""MRPC: whether two sentences are paraphrases.

    bertjax finetune --config configs/finetune/mrpc.py --config.data.path=glue/MRPC

Section 4.1 of the paper: batch 32 and 3 epochs, at one of its four rates. glue.py tries all four.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults(
        "classification",
        "f1",
        glue="MRPC",
        text="#1 String,sentence1",
        text_pair="#2 String,sentence2",
        label="Quality,label",
        labels="0,1",
    )
