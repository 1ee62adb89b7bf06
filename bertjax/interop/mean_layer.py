"""Mean pooling for a classifier, written as one more layer of the encoder, so that any library runs it.

transformers' classifiers read the first token, and most embedders were made for the mean of all tokens. In the added
layer, queries and keys are 0, so each token attends to all alike and receives their mean. That mean is multiplied until
it drowns the residual, and the norm brings it back to size. The feed-forward is 0. Training may then move these
weights like any others.
"""

import dataclasses
from typing import Any

import numpy as np

from bertjax.interop import tensors
from bertjax.interop.bundle import Bundle
from bertjax.model.config import ModelConfig

KEY = "mean_layer"  # In a saved task's settings.
_GAIN = 256.0  # Small enough for float16.
_POOLER_GAIN = 0.25  # Keeps most of a normalised vector where tanh is nearly straight.


def suits(config: ModelConfig) -> bool:
    """Whether a layer of this network can attend evenly, and can have weights of its own."""
    is_uneven = config.causal or config.local_window or config.relative_attention == "scalar"
    return not (is_uneven or config.pre_norm or config.shared_layers or config.key_value_heads)


def is_in(model: Bundle) -> bool:
    return bool(model.task and model.task.settings.get(KEY))


def added_to(model: Bundle) -> Bundle:
    layers = tensors.flatten(model.params["encoder"]["layers"])
    identity = np.eye(model.config.hidden_size, dtype=np.float32)
    own = {"value/kernel": identity, "attention_output/kernel": _GAIN * identity}
    for name, stacked in layers.items():
        plain = np.full_like(stacked[0], name.endswith("norm/scale"))
        layers[name] = np.concatenate([stacked, own.get(name, plain)[None]])
    return _with_layers(model, layers)


def removed_from(model: Bundle) -> Bundle:
    """Returns a model without the layer, after which all of a text's tokens would have one vector; or its head."""
    if not is_in(model):
        return model
    if not model.params:
        config = dataclasses.replace(model.config, num_hidden_layers=model.config.num_hidden_layers - 1)
        return dataclasses.replace(model, config=config, task=None)
    layers = {name: stacked[:-1] for name, stacked in tensors.flatten(model.params["encoder"]["layers"]).items()}
    return _with_layers(dataclasses.replace(model, params={"encoder": model.params["encoder"]}, task=None), layers)


def plain_pooler(config: ModelConfig) -> dict[str, np.ndarray]:
    """Returns a pooler that passes its vector on almost as it is. ReLU and GELU are straight only above 0."""
    width, shift = config.hidden_size, 0 if config.pooler_act == "tanh" else 2
    return {"kernel": _POOLER_GAIN * np.eye(width, dtype=np.float32), "bias": np.full(width, shift, np.float32)}


def _with_layers(model: Bundle, layers: dict[str, Any]) -> Bundle:
    encoder = model.params["encoder"] | {"layers": tensors.unflatten(layers)}
    config = dataclasses.replace(model.config, num_hidden_layers=len(layers["value/kernel"]))
    return dataclasses.replace(model, config=config, params=model.params | {"encoder": encoder})
