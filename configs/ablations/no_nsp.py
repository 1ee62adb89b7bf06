"""Table 5, "No NSP": BERT-Base with the masked-LM loss alone, on contiguous text.

python -m bertjax.train --config configs/ablations/no_nsp.py
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.next_sentence = False
    config.data.examples = "documents"
    return config
