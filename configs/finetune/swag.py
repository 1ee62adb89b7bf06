"""SWAG: which of four endings continues a sentence. A file with no header is read as CODAH's.

    bertjax finetune --config configs/finetune/swag.py --config.data.path=swag

Section 4.4 of the paper: batch 16, rate 2e-5, 3 epochs.
"""

from bertjax.task_config import defaults


def get_config():
    config = defaults("choice", "accuracy", text="sent1,text", text_pair="sent2")
    config.data.columns = "category,text,ending0,ending1,ending2,ending3,label"
    config.batch_size = 16
    return config
