"""DeBERTa-v3-Base (He et al., 2021): disentangled attention, trained on replaced tokens with disentangled sharing.

    python -m bertjax.train --config configs/deberta_base.py --workdir gs://BUCKET/deberta --config.data.corpus=CORPUS

The exported encoder is that of microsoft/DeBERTa. The generator, the head on replaced tokens, the masks and the
clipping are ELECTRA's and not the original's: docs/pre-training.md lists each difference.

The schedule, the betas and the loss's weight are the paper's as others report them: 500,000 steps of 8,192 rows, over
160 GB of text. Those would read Wikipedia about 400 times, so the run is refused unless you give it more text or choose
its steps. A cased Unigram vocabulary of the original's size is learned from the corpus; `--config.data.vocab=MODEL`
takes an existing one instead.
"""

from ml_collections import ConfigDict

from bertjax.config import phase, stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.update(objective="replaced_tokens", discriminator_weight=50.0, next_sentence=False)
    config.generator.update(width=1.0, depth=0.5, sharing="disentangled")
    config.model.update(relative_attention="disentangled", relative_buckets=512, relative_distance=512)
    config.model.update(absolute_positions=False, type_vocab_size=0, layer_norm_eps=1e-7)
    config.model.update(hidden_act="gelu_erf", pooler_act="gelu_erf")
    config.update(steps=500_000, batch_size=8192, learning_rate=5e-4, warmup=0.02)
    config.update(log_every=20, eval_every=2000, checkpoint_every=2000)
    config.optimizer.update(name="adamw", beta2=0.98)
    config.masking.update(mask=1.0, random=0.0, keep=0.0)
    config.data.update(vocab="", tokenizer="unigram", vocab_size=128_000, examples="full_sentences")
    config.phases = (phase(512),)
    return config
