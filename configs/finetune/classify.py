"""Your own texts or pairs, from CSV, TSV, JSON lines or Parquet with named columns.

    bertjax finetune --config configs/finetune/classify.py --config.data.path=FOLDER_OR_FILE

The columns are `text` and `label` unless data.text, data.text_pair and data.label name others.
To predict a number instead of a class, add --config.data.labels=score.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults("classification")
