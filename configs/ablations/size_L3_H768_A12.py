"""Table 6: 3 layers of 768 with 12 heads, otherwise the paper's recipe.

python -m bertjax.train --config configs/ablations/size_L3_H768_A12.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.model.update(num_hidden_layers=3, hidden_size=768, num_attention_heads=12, intermediate_size=3072)
    return config
