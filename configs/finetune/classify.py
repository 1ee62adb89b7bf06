"""Your own texts or pairs, from CSV, TSV, JSON lines or Parquet with named columns.

    bertjax finetune --config configs/finetune/classify.py --config.data.path=FOLDER_OR_FILE

The columns are `text` and `label` unless data.text, data.text_pair and data.label name others.
To predict a number instead of a class, add --config.data.labels=score.
The run works out the rest from the model and the data, unless you set it: see docs/fine-tuning.md.
"""

from bertjax.task_config import defaults


def get_config():
    return defaults("classification")
