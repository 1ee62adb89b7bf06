"""The feature-based approach: a BiLSTM that tags from the layers of a frozen encoder.

    bertjax finetune --config configs/finetune/conll_features.py --config.data.path=conll2003

The best row of the paper's Table 7; head.features gives the others. The paper does not list its rate or epochs, and
these are usual ones for a network that starts at random.
"""

from bertjax.config import stock


def get_config():
    config = stock("finetune/conll.py")
    config.head.update(freeze_encoder=True, features="concat_last_four", bilstm_layers=2, bilstm_size=768)
    config.update(learning_rate=1e-3, epochs=10.0, calibrate=False)
    return config
