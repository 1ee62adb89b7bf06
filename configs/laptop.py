"""A useful encoder from raw text in an hour on a laptop: 3 layers of 192, and 8,192 pieces learned from the corpus.

    python -m bertjax.train --config configs/laptop.py --config.data.corpus=CORPUS

The block is BERT's with rotary positions and a gated feed-forward, which transformers loads as GTE. It also starts and
trains otherwise than the paper's: wired attention heads, short rows first, 30% masking, Muon, a z-loss and no dropout.
docs/results.md has its scores. They show nothing of a larger model.

At this size, masked LM alone wears the wired heads away, and so does a higher rate. So keep next-sentence prediction.
"""

from ml_collections import ConfigDict

from bertjax.config import phase, pretraining_defaults


def get_config() -> ConfigDict:
    config = pretraining_defaults()
    config.model.update(num_hidden_layers=3, hidden_size=192, num_attention_heads=4, intermediate_size=512)
    config.model.update(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.05)
    config.model.update(rotary=True, rope_theta=160000.0, gated=True, intermediate_bias=False, hidden_act="gelu_erf")
    config.wire_heads = True  # Keep `next_sentence` with it, or pre-training undoes the matching head.
    config.update(steps=5600, batch_size=64, learning_rate=3e-3, warmup=0.02, decay="stable", cooldown=0.5)
    config.update(log_every=50, eval_every=1000, checkpoint_every=500)
    config.optimizer.update(name="muon", beta2=0.98)
    config.masking.rate = 0.3
    config.z_loss = 1e-4
    config.phases = (
        phase(64, share=0.75),
        phase(128, share=0.18, batch_scale=1 / 2),
        phase(512, share=0.07, batch_scale=1 / 8),
    )
    config.data.update(vocab_size=8192, eval_rows=512)
    return config
