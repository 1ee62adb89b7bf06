"""Continues pre-training a released model on your own text. The model brings its shape, vocabulary and casing.

    python -m bertjax.train --config configs/continue.py --config.init=MODEL --config.data.corpus=CORPUS

The rate is the one that the original's README suggests. Held-out loss is also measured before the first step.
BERT continues on sentence pairs. RoBERTa, the released ModernBERT and the other families continue on masked words
alone, with `next_sentence=False` and `data.examples=documents`, unless you set those keys.
"""

from ml_collections import ConfigDict

from bertjax.config import phase, pretraining_defaults


def get_config() -> ConfigDict:
    config = pretraining_defaults()
    config.update(init="google-bert/bert-base-uncased", steps=10_000, batch_size=32, learning_rate=2e-5, warmup=0.1)
    config.update(log_every=50, eval_every=500, checkpoint_every=500)
    config.phases = (phase(128, share=0.9), phase(512, share=0.1))
    return config
