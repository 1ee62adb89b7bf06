"""ALBERT-Base (Lan et al., 2020): one block at every depth, narrow embeddings, sentence order and n-gram masks.

    python -m bertjax.train --config configs/albert_base.py --workdir gs://BUCKET/albert_base

The network is that of version 2, which has no dropout, and the schedule is the paper's. An uncased Unigram vocabulary
of the original's size is learned from the corpus; `--config.data.vocab=albert/albert-base-v2` takes the released one.
docs/pre-training.md lists where this differs from the original.
"""

from ml_collections import ConfigDict

from bertjax.config import phase, stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.model.update(embedding_size=128, shared_layers=True)
    config.model.update(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    config.update(steps=125_000, batch_size=4096, learning_rate=1.76e-3, warmup=0.025)
    config.update(log_every=20, eval_every=2000, checkpoint_every=2000)
    config.optimizer.name = "lamb"
    config.masking.update(whole_word=True, ngram=3)
    config.data.update(examples="order", vocab="", tokenizer="unigram", vocab_size=30_000, lowercase=True)
    config.phases = (phase(512),)
    return config
