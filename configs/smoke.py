"""Checks an installation: both phases, on English prose that ships with Python, in under a minute and with no download.

python -m bertjax.train --config configs/smoke.py
"""

from ml_collections import ConfigDict

from bertjax.config import phase, pretraining_defaults


def get_config() -> ConfigDict:
    config = pretraining_defaults()
    config.model.update(num_hidden_layers=2, hidden_size=64, num_attention_heads=2, intermediate_size=128)
    config.update(steps=100, batch_size=8, learning_rate=3e-3, warmup=0.1, z_loss=1e-4)
    config.update(log_every=10, eval_every=50, checkpoint_every=50)
    config.phases = (phase(128, share=0.9), phase(512, share=0.1))
    config.data.update(corpus="builtin:pydoc", vocab_size=1024)
    return config
