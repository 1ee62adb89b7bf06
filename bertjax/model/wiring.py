"""Initial weights in which some attention heads already do what a long pre-training would teach them.

A model that has seen few tokens has no head that finds a piece of one text again in the other, so it cannot compare two
texts, and fine-tuning does not teach it to. Here the first layer's first head starts as such a head. In every layer,
the second head starts by looking at the token before, and the third at the token after. Only values change: the network
is still BERT's, and training may undo any of it.

For that, the embeddings begin with their parts in separate features:

    0                     which text of a pair the token is in
    1                     empty. The matching head writes here in which text it found the token's piece
    the last head's worth sines and cosines of the position
    the rest              the piece
"""

import numpy as np
import scipy

from bertjax.errors import UserError
from bertjax.model import parameters
from bertjax.model.config import ModelConfig
from bertjax.model.parameters import Params

_TEXT, _FOUND_IN = 0, 1  # Features.
_MATCHING_HEAD = 0
_NEIGHBOUR_HEADS = {1: -1, 2: 1}  # How far each looks.

_TEXT_SIZE = 3.0  # Of that feature, in units of `initializer_range`.
_MATCH_GAIN = 1.6
_OTHER_TEXT_GAIN = 0.7
_FOUND_GAIN = 1.5
_NEIGHBOUR_GAIN = 1.3
_SHORTEST_WAVE, _LONGEST_WAVE = 4, 400  # In tokens.


def check(config: ModelConfig) -> None:
    needs = {
        "at least 3 attention heads, of an even size": config.num_attention_heads >= 3 and config.head_size % 2 == 0,
        "a table of positions, and so model.rotary=False": config.position_rows > 0,
        "model.type_vocab_size=2": config.type_vocab_size == 2,
        "model.embedding_size=0": not config.embedding_size,
        "model.causal=False": not config.causal,
    }
    for need, is_met in needs.items():
        if not is_met:
            raise UserError(f"wire_heads=True needs {need}. Change the model, or set --config.wire_heads=False.")


def wire(params: Params, config: ModelConfig) -> Params:
    """A copy of random NumPy parameters, with the encoder's embeddings and heads set as described above."""
    wired = parameters.unflatten({name: np.array(array) for name, array in parameters.flatten(params).items()})
    _separate_the_embeddings(wired["encoder"]["embeddings"], config)
    _wire_the_matching_head(wired["encoder"]["layers"], config)
    for head, distance in _NEIGHBOUR_HEADS.items():
        _wire_a_neighbour_head(wired["encoder"]["layers"], config, head, distance)
    return wired


def _separate_the_embeddings(embeddings: Params, config: ModelConfig) -> None:
    unit = config.initializer_range
    embeddings["word"][:, ~_is_of_the_piece(config)] = 0

    embeddings["token_type"][:] = 0
    embeddings["token_type"][:, _TEXT] = np.array([-1, 1]) * _TEXT_SIZE * unit

    angles = np.outer(np.arange(config.position_rows), _frequencies(config))
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(config.position_rows, -1)
    embeddings["position"][:] = 0
    embeddings["position"][:, -config.head_size :] = waves * np.sqrt(2) * unit


def _wire_the_matching_head(layers: Params, config: ModelConfig) -> None:
    """Sets a head so that it finds a piece of one text again in the other.

    Equal queries and keys score highest where the pieces are equal. The head's first feature is about the texts.
    """
    own = _features_of(_MATCHING_HEAD, config)
    query, key, value = (layers[name]["kernel"][0, :, own] for name in ("query", "key", "value"))
    output = layers["attention_output"]["kernel"][0, own]

    query *= _MATCH_GAIN / (config.initializer_range * np.sqrt(config.hidden_size))
    query[~_is_of_the_piece(config)] = 0
    query[:, 0] = 0
    key[:] = query
    # With opposite signs, a copy in the other text beats the token itself.
    query[_TEXT, 0] = _OTHER_TEXT_GAIN
    key[_TEXT, 0] = -_OTHER_TEXT_GAIN

    value[:, 0] = 0
    value[_TEXT, 0] = 1
    output[0] = 0
    output[0, _FOUND_IN] = _FOUND_GAIN


def _wire_a_neighbour_head(layers: Params, config: ModelConfig, head: int, distance: int) -> None:
    """A query is its token's waves, turned on by `distance` tokens. That is the key of the token so far away."""
    turns = [
        [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]] for angle in distance * _frequencies(config)
    ]
    waves, own = slice(-config.head_size, None), _features_of(head, config)
    layers["query"]["kernel"][:, waves, own] += _NEIGHBOUR_GAIN * scipy.linalg.block_diag(*turns)
    layers["key"]["kernel"][:, waves, own] += _NEIGHBOUR_GAIN * np.eye(config.head_size)


def _is_of_the_piece(config: ModelConfig) -> np.ndarray:
    """Returns bool [hidden]: which features stand for the piece."""
    features = np.arange(config.hidden_size)
    return (features > _FOUND_IN) & (features < config.hidden_size - config.head_size)


def _frequencies(config: ModelConfig) -> np.ndarray:
    """Radians a token, for each pair of a sine and a cosine."""
    return 2 * np.pi / np.geomspace(_SHORTEST_WAVE, _LONGEST_WAVE, config.head_size // 2)


def _features_of(head: int, config: ModelConfig) -> slice:
    return slice(head * config.head_size, (head + 1) * config.head_size)
