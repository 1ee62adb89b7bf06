"""CoLA: whether a sentence is grammatical.

    bertjax finetune --config configs/finetune/cola.py --config.data.path=glue/CoLA

Section 4.1 of the paper: batch 32 and 3 epochs, at one of its four rates. glue.py tries all four.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults(
        "classification",
        "matthews",
        glue="CoLA",
        text="sentence",
        labels="0,1",
        columns="source,label,original mark,sentence",
    )
