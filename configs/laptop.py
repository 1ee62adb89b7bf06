"""A useful BERT from raw text in under an hour on a laptop: 2 layers of 128, with 8,192 pieces learned from the corpus.

    python -m bertjax.train --config configs/laptop.py --config.data.corpus=CORPUS

The network is exactly BERT's. What differs from the paper is how it starts and trains: wired attention heads, short
rows first, 30% masking, Muon, a z-loss and no dropout. docs/results.md has its scores.

At this size, masked LM alone wore the wired heads away, and so did a rate of 8e-3. So keep next-sentence prediction.
"""

from ml_collections import ConfigDict

from bertjax.config import phase, pretraining_defaults


def get_config() -> ConfigDict:
    config = pretraining_defaults()
    config.model.update(num_hidden_layers=2, hidden_size=128, num_attention_heads=4, intermediate_size=512)
    config.model.update(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0, initializer_range=0.05)
    config.wire_heads = True  # Keep `next_sentence` with it, or pre-training undoes the matching head.
    config.update(steps=7000, batch_size=64, learning_rate=2.5e-3, warmup=0.02, decay="stable", cooldown=0.5)
    config.update(log_every=50, eval_every=500, checkpoint_every=500)
    config.optimizer.update(name="muon", beta2=0.98)
    config.masking.rate = 0.3
    config.z_loss = 1e-4
    config.phases = (
        phase(64, share=0.75),
        phase(128, share=0.22, batch_scale=1 / 2),
        phase(512, share=0.03, batch_scale=1 / 8),
    )
    config.data.update(vocab_size=8192, eval_rows=512)
    return config
