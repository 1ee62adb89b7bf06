"""Initial weights in which some attention heads already do what a long pre-training would teach them.

A model that has seen few tokens has no head that finds a piece of one text again in the other, so it cannot compare two
texts, and fine-tuning does not teach it to. Here the first layer's first head starts as such a head. In every layer,
the second head starts by looking at the token before, and the third at the token after. Only values change: the network
is the same, and training may undo any of it.

For that, the embeddings begin with their parts in separate features:

    0                     which text of a pair the token is in
    1                     empty. The matching head writes here in which text it found the token's piece
    the last head's worth sines and cosines of the position, if there is a table of positions
    the rest              the piece

Rotary positions turn each pair of a head's features at its own frequency. The matching head then uses the pairs that
hardly turn, and the other two heads those that turn fast.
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

# With a table of positions.
_NEIGHBOUR_GAIN = 1.3
_SHORTEST_WAVE, _LONGEST_WAVE = 4, 400  # In tokens.

# With rotary positions.
_SLOW, _FAST = 0.012, 0.04  # In radians a token.
_SLOW_GAIN = 0.9
_NEIGHBOUR_LEAD = 1.5  # How far the neighbour's score is above those on either side of it.
_LEAST_THETA = 1000  # A smaller one leaves too few slow pairs.


def check(config: ModelConfig) -> None:
    needs = {
        "at least 3 attention heads, of an even size": config.num_attention_heads >= 3 and config.head_size % 2 == 0,
        "a table of positions, or model.rotary=True": config.position_rows > 0 or config.rotary,
        "model.type_vocab_size=2": config.type_vocab_size == 2,
        "model.embedding_size=0": not config.embedding_size,
        "model.key_value_heads=0": not config.key_value_heads,
        "model.causal=False": not config.causal,
    }
    if config.rotary:
        needs["biases in attention, with rotary positions"] = config.has_bias("query")
        needs[f"model.rope_theta of at least {_LEAST_THETA}"] = config.rope_theta >= _LEAST_THETA
        needs["model.local_window=0, with rotary positions"] = not config.local_window
    for need, is_met in needs.items():
        if not is_met:
            raise UserError(f"wire_heads=True needs {need}. Change the model, or set --config.wire_heads=False.")


def wire(params: Params, config: ModelConfig) -> Params:
    """A copy of random NumPy parameters, with the encoder's embeddings and heads set as described above."""
    wired = parameters.unflatten({name: np.array(array) for name, array in parameters.flatten(params).items()})
    _separate_the_embeddings(wired["encoder"]["embeddings"], config)
    _wire_the_matching_head(wired["encoder"]["layers"], config)
    wire_a_neighbour_head = _wire_a_rotary_neighbour_head if config.rotary else _wire_a_neighbour_head
    for head, distance in _NEIGHBOUR_HEADS.items():
        wire_a_neighbour_head(wired["encoder"]["layers"], config, head, distance)
    return wired


def _separate_the_embeddings(embeddings: Params, config: ModelConfig) -> None:
    unit = config.initializer_range
    embeddings["word"][:, ~_is_of_the_piece(config)] = 0

    embeddings["token_type"][:] = 0
    embeddings["token_type"][:, _TEXT] = np.array([-1, 1]) * _TEXT_SIZE * unit
    if config.rotary:
        return

    angles = np.outer(np.arange(config.position_rows), _frequencies(config))
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=-1).reshape(config.position_rows, -1)
    embeddings["position"][:] = 0
    embeddings["position"][:, -config.head_size :] = waves * np.sqrt(2) * unit


def _wire_the_matching_head(layers: Params, config: ModelConfig) -> None:
    """Sets a head so that it finds a piece of one text again in the other.

    Equal queries and keys score highest where the pieces are equal. One of the head's features is about the texts.
    """
    own = _features_of(_MATCHING_HEAD, config)
    query, key, value = (layers[name]["kernel"][0, :, own] for name in ("query", "key", "value"))
    output = layers["attention_output"]["kernel"][0, own]

    query *= _MATCH_GAIN / (config.initializer_range * np.sqrt(config.hidden_size))
    query[~_is_of_the_piece(config)] = 0
    of_the_texts = 0
    if config.rotary:
        is_slow = np.tile(_rotary_frequencies(config) < _SLOW, 2)
        query *= _SLOW_GAIN * is_slow / np.sqrt(max(is_slow.mean(), 1 / config.head_size))
        of_the_texts = -1  # The slowest.
    query[:, of_the_texts] = 0
    key[:] = query
    # With opposite signs, a copy in the other text beats the token itself.
    query[_TEXT, of_the_texts] = _OTHER_TEXT_GAIN
    key[_TEXT, of_the_texts] = -_OTHER_TEXT_GAIN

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


def _wire_a_rotary_neighbour_head(layers: Params, config: ModelConfig, head: int, distance: int) -> None:
    """Every key has the same bias, and every query that bias turned on by `distance` tokens."""
    frequencies = _rotary_frequencies(config)
    is_fast = frequencies > _FAST
    lead = np.sum(1 - np.cos(frequencies[is_fast])) / np.sqrt(config.head_size)  # With biases of length 1.
    lengths = np.tile(is_fast * np.sqrt(_NEIGHBOUR_LEAD / lead), 2)
    for name, angles in {"query": distance * frequencies, "key": 0 * frequencies}.items():
        layers[name]["bias"][:, _features_of(head, config)] = lengths * np.concat([np.cos(angles), np.sin(angles)])


def _is_of_the_piece(config: ModelConfig) -> np.ndarray:
    """Returns bool [hidden]: which features stand for the piece."""
    features = np.arange(config.hidden_size)
    waves = 0 if config.rotary else config.head_size
    return (features > _FOUND_IN) & (features < config.hidden_size - waves)


def _frequencies(config: ModelConfig) -> np.ndarray:
    """Radians a token, for each pair of a sine and a cosine."""
    return 2 * np.pi / np.geomspace(_SHORTEST_WAVE, _LONGEST_WAVE, config.head_size // 2)


def _rotary_frequencies(config: ModelConfig) -> np.ndarray:
    """Radians a token, for each pair of a feature in a head's first half and its twin in the second."""
    return config.rope_theta ** -np.linspace(0, 1, config.head_size // 2, endpoint=False)


def _features_of(head: int, config: ModelConfig) -> slice:
    return slice(head * config.head_size, (head + 1) * config.head_size)
