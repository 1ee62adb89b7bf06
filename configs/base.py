"""BERT-Base as in the paper (Devlin et al., 2019, appendix A.2): 110M parameters, 1M steps of 256 rows.

    python -m bertjax.train --config configs/base.py --workdir gs://BUCKET/base

Rows are packed, so on Wikipedia a step holds about 290 examples at length 128 and 330 at 512, where the paper's held
256. `--config.data.pack=False` gives the paper's batch exactly.
"""

from ml_collections import ConfigDict

from bertjax.config import phase, pretraining_defaults


def get_config() -> ConfigDict:
    config = pretraining_defaults()
    config.model.update(num_hidden_layers=12, hidden_size=768, num_attention_heads=12, intermediate_size=3072)
    config.update(steps=1_000_000, batch_size=256, learning_rate=1e-4, warmup=0.01)
    config.phases = (phase(128, share=0.9), phase(512, share=0.1))
    config.data.vocab = "google-bert/bert-base-uncased"
    config.data.corpus = "tfds:wikipedia/20230601.en@gs://tfds-data/datasets"
    # The paper also used BooksCorpus, which is no longer distributed. To add books of your own:
    # config.data.corpus += ",gs://BUCKET/books"
    return config
