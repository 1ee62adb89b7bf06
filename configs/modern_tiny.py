"""The modern recipe at tiny.py's size: 2 layers of 128 and 8,192 learned pieces, for 2,000 steps of 4,096 tokens.

    python -m bertjax.train --config configs/modern_tiny.py --config.data.corpus=CORPUS

No weights were released at this size; see modern_base.py.
"""

from ml_collections import ConfigDict

from bertjax.config import phase, stock


def get_config() -> ConfigDict:
    config = stock("modern_base.py")
    config.model.update(num_hidden_layers=2, hidden_size=128, num_attention_heads=2, intermediate_size=384)
    config.model.update(max_position_embeddings=512, local_window=32, global_every=2, initializer_range=0.05)
    config.model.attention_output_dropout_prob = 0.0
    config.update(steps=2000, batch_size=32, learning_rate=5e-3, warmup=0.05, cooldown=0.4)
    config.update(log_every=50, eval_every=250, checkpoint_every=500)
    config.optimizer.name = "muon"
    config.data.update(corpus="", vocab="", vocab_size=8192)
    config.phases = (phase(128, share=0.95), phase(512, share=0.05, batch_scale=0.25))
    return config
