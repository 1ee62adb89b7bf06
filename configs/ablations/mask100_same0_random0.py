"""Table 8: a chosen piece becomes [MASK] 100% of the time, stays 0%, and becomes a random piece 0%.

python -m bertjax.train --config configs/ablations/mask100_same0_random0.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.masking.update(mask=1.0, keep=0.0, random=0.0)
    return config
