"""Table 5, "LTR & No NSP": every position predicts the next piece. The causal mask stays in fine-tuning.

python -m bertjax.train --config configs/ablations/left_to_right.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("ablations/no_nsp.py")
    config.model.causal = True
    return config
