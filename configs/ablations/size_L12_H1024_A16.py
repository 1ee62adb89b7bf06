"""Table 6: 12 layers of 1024 with 16 heads, otherwise the paper's recipe.

python -m bertjax.train --config configs/ablations/size_L12_H1024_A16.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.model.update(num_hidden_layers=12, hidden_size=1024, num_attention_heads=16, intermediate_size=4096)
    return config
