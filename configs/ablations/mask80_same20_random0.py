"""Table 8: a chosen piece becomes [MASK] 80% of the time, stays 20%, and becomes a random piece 0%.

python -m bertjax.train --config configs/ablations/mask80_same20_random0.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.masking.update(mask=0.8, keep=0.2, random=0.0)
    return config
