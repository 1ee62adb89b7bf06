"""BERT-Large with whole-word masking: all the pieces of a word are chosen together, at the same overall rate.

python -m bertjax.train --config configs/large_wwm.py --workdir gs://BUCKET/wwm
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("large.py")
    config.masking.whole_word = True
    return config
