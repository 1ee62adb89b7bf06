"""Continues pre-training a released model on your own text. The model brings its shape, vocabulary and casing.

    python -m bertjax.train --config configs/continue.py --config.init=MODEL --config.data.corpus=CORPUS

The steps and the batch follow the corpus's size. The objective, the masks, the optimizer and the rate follow the
model's family. After `bertjax vocab --replace` the last two are Muon and a far higher rate.
The log gives each value, and a key that you set is left alone. See docs/pre-training.md.
Held-out loss is also measured before the first step, and a model that ends worse than it began is not written.
"""

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bertjax.config import phase, pretraining_defaults


def get_config() -> ConfigDict:
    config = pretraining_defaults()
    config.update(init="google-bert/bert-base-uncased", warmup=0.1)
    config.update(log_every=50, eval_every=500, checkpoint_every=500)
    config.z_loss = 1e-4
    config.phases = (phase(128, share=0.9), phase(512, share=0.1))
    # These are left unset, for the run to work out.
    config.steps, config.batch_size, config.learning_rate = placeholder(int), placeholder(int), placeholder(float)
    config.optimizer.name, config.optimizer.beta2 = placeholder(str), placeholder(float)
    for key, value in config.masking.items():
        config.masking[key] = placeholder(type(value))
    return config
