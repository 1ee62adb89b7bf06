"""The 24 miniature sizes (Turc et al., 2019) by name, with the paper's recipe.

    python -m bertjax.train --config configs/miniature.py:L-4_H-256

Layers are 2, 4, ..., 12 and widths 128, 256, 512 or 768. Five also answer to tiny, mini, small, medium and base.
"""

from ml_collections import ConfigDict

from bertjax.config import stock
from bertjax.errors import UserError

SIZES = {f"L-{layers}_H-{width}": (layers, width) for layers in range(2, 13, 2) for width in (128, 256, 512, 768)}
NICKNAMES = {"tiny": (2, 128), "mini": (4, 256), "small": (4, 512), "medium": (8, 512), "base": (12, 768)}


def get_config(name: str = "mini") -> ConfigDict:
    as_released = {f"{size}_A-{width // 64}": (layers, width) for size, (layers, width) in SIZES.items()}
    known = {key.lower(): size for key, size in (SIZES | NICKNAMES | as_released).items()}
    if name.lower() not in known:
        raise UserError(f"{name} is not a miniature. Their names are {', '.join([*NICKNAMES, *SIZES])}.")
    layers, width = known[name.lower()]
    config = stock("base.py")
    config.model.update(
        num_hidden_layers=layers, hidden_size=width, num_attention_heads=width // 64, intermediate_size=4 * width
    )
    return config
