"""SQuAD 1.1, or any questions in its format whose answers are all in their contexts.

    bertjax finetune --config configs/finetune/squad1.py --config.data.path=squad

Section 4.2 of the paper: batch 32, rate 5e-5, 3 epochs. The windows are run_squad.py's.
"""

from bertjax.task_config import defaults


def get_config():
    config = defaults("span", "f1", prefer="v1.1")
    config.update(learning_rate=5e-5, max_length=384)
    return config
