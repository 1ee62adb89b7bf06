"""Table 8: a chosen piece becomes [MASK] 0% of the time, stays 20%, and becomes a random piece 80%.

python -m bertjax.train --config configs/ablations/mask0_same20_random80.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.masking.update(mask=0.0, keep=0.2, random=0.8)
    return config
