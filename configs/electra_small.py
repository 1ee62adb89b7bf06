"""ELECTRA-Small (Clark et al., 2020), with the defaults of google-research/electra: 14M parameters, 1M steps of 128.

    python -m bertjax.train --config configs/electra_small.py --workdir gs://BUCKET/electra_small

The model is the discriminator. The generator, a quarter as wide, is exported to the workdir's generator/.
docs/pre-training.md lists where this differs from the original.
"""

from ml_collections import ConfigDict

from bertjax.config import phase, stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.update(objective="replaced_tokens", discriminator_weight=50.0, next_sentence=False)
    config.generator.update(width=0.25, depth=1.0, sharing="tied")
    config.model.update(num_hidden_layers=12, hidden_size=256, num_attention_heads=4, intermediate_size=1024)
    config.model.update(embedding_size=128, hidden_act="gelu_erf", pooler_act="gelu_erf")
    config.update(steps=1_000_000, batch_size=128, learning_rate=5e-4, warmup=0.01)
    config.masking.update(mask=0.85, random=0.0, keep=0.15)
    config.data.update(examples="segments")
    config.phases = (phase(128),)
    return config
