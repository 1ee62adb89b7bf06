"""Table 8: a chosen piece becomes [MASK] 80% of the time, stays 0%, and becomes a random piece 20%.

python -m bertjax.train --config configs/ablations/mask80_same0_random20.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.masking.update(mask=0.8, keep=0.0, random=0.2)
    return config
