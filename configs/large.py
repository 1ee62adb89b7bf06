"""BERT-Large as in the paper (Devlin et al., 2019, appendix A.2): 336M parameters, 1M steps of 256 rows.

    python -m bertjax.train --config configs/large.py --workdir gs://BUCKET/large

The recipe is base.py's: 90% of the steps at length 128 and 10% at 512, on Wikipedia with the released vocabulary.
Rows are packed, so a step holds about 290 examples at length 128 and 330 at 512, where the paper's held 256.
`--config.data.pack=False` gives the paper's batch exactly.
"""

from ml_collections import ConfigDict

from bertjax.config import stock


def get_config() -> ConfigDict:
    config = stock("base.py")
    config.model.update(num_hidden_layers=24, hidden_size=1024, num_attention_heads=16, intermediate_size=4096)
    # The paper also used BooksCorpus, which is no longer distributed. To add books of your own:
    # config.data.corpus += ",gs://BUCKET/books"
    return config
