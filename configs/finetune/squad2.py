"""SQuAD 2.0, in which a question may have no answer.

    bertjax finetune --config configs/finetune/squad2.py --config.data.path=squad

Section 4.3 of the paper: batch 48, rate 5e-5, 2 epochs, and the null threshold with the best dev F1.
"""

from bertjax.task_config import defaults


def get_config():
    config = defaults("span", "f1", prefer="v2.0")
    config.update(learning_rate=5e-5, batch_size=48, epochs=2.0, max_length=384)
    config.task.update(allow_null=True, tune_threshold=True)
    return config
