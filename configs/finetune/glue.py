"""The paper's Table 1 for one model: each GLUE task at four rates, with the best chosen on dev.

    bertjax finetune --config configs/finetune/glue.py --config.data.path=glue

For BERT-Large the paper also took the best of several restarts: add --config.sweep.restarts=5.
"""

from bertjax.task_config import defaults


def get_config():
    config = defaults()
    config.update(learning_rate=2e-5, epochs=3.0, max_length=128, class_weights="")
    config.update(keep_best=False, fit_head=False, folds=0, calibrate=False, baselines=False)
    config.sweep.glue_tasks = ("mnli", "qqp", "qnli", "sst2", "cola", "stsb", "mrpc", "rte")
    config.sweep.learning_rates = (5e-5, 4e-5, 3e-5, 2e-5)
    return config
