"""QQP: whether two questions are duplicates. The first release of its files has a few broken rows.

    bertjax finetune --config configs/finetune/qqp.py --config.data.path=glue/QQP

Section 4.1 of the paper: batch 32 and 3 epochs, at one of its four rates. glue.py tries all four.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults(
        "classification",
        "f1",
        glue="QQP",
        text="question1",
        text_pair="question2",
        label="is_duplicate,label",
        labels="0,1",
        skip_bad_rows=True,
    )
