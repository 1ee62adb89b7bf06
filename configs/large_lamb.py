"""BERT-Large in 8,601 large steps with LAMB (You et al., 2019), using the settings of NVIDIA's DeepLearningExamples.

    python -m bertjax.train --config configs/large_lamb.py --workdir gs://BUCKET/lamb

7,038 steps of 65,536 rows at length 128, then 1,563 of 32,768 at 512 with a second warm-up. The moments carry over.
"""

from ml_collections import ConfigDict

from bertjax.config import phase, stock


def get_config() -> ConfigDict:
    config = stock("large.py")
    config.update(steps=8601, batch_size=65_536, learning_rate=6e-3, decay="sqrt", schedule_per_phase=True)
    config.update(log_every=5, eval_every=200, checkpoint_every=200)
    config.optimizer.name = "lamb"
    config.phases = (
        phase(128, share=7038, warmup=0.2843),
        phase(512, share=1563, warmup=0.128, batch_scale=0.5, rate_scale=4 / 6),
    )
    return config
