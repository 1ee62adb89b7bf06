"""Table 8: a chosen piece becomes [MASK] 80% of the time, stays 10%, and becomes a random piece 10%.

python -m bertjax.train --config configs/ablations/mask80_same10_random10.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.masking.update(mask=0.8, keep=0.1, random=0.1)
    return config
