"""The smallest run with two phases, for tests: 8 steps at length 16, then 4 at 32."""

from bertjax.config import phase, pretraining_defaults


def get_config():
    config = pretraining_defaults()
    config.model.update(num_hidden_layers=1, hidden_size=16, num_attention_heads=2, intermediate_size=32)
    config.model.max_position_embeddings = 32
    config.update(
        steps=12, batch_size=32, learning_rate=3e-3, warmup=0.2, log_every=1, eval_every=5, checkpoint_every=3
    )
    config.phases = (phase(16, share=2), phase(32, share=1))
    return config
