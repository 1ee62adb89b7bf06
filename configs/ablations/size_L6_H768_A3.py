"""Table 6: 6 layers of 768 with 3 heads, otherwise the paper's recipe.

python -m bertjax.train --config configs/ablations/size_L6_H768_A3.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.model.update(num_hidden_layers=6, hidden_size=768, num_attention_heads=3, intermediate_size=3072)
    return config
