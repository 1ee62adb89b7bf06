"""MNLI: entailment. `dev` and `test` are the matched sets.

    bertjax finetune --config configs/finetune/mnli.py --config.data.path=glue/MNLI

Section 4.1 of the paper: batch 32 and 3 epochs, at one of its four rates. glue.py tries all four.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults(
        "classification",
        "accuracy",
        glue="MNLI",
        text="sentence1,premise",
        text_pair="sentence2,hypothesis",
        label="gold_label,label",
        labels="contradiction,entailment,neutral",
        prefer="_matched",
        extra="dev_mismatched.tsv,test_mismatched.tsv,../diagnostic/diagnostic.tsv",
    )
