"""Table 8: a chosen piece becomes [MASK] 0% of the time, stays 0%, and becomes a random piece 100%.

python -m bertjax.train --config configs/ablations/mask0_same0_random100.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.masking.update(mask=0.0, keep=0.0, random=1.0)
    return config
