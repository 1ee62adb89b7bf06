"""Parameter trees, which are plain nested dicts.

    encoder/embeddings/{word, position, token_type, norm, projection}
    encoder/relative/{table, norm}
    encoder/layers/{query, key, value, attention_output, attention_norm, intermediate, gate, output, output_norm}
    transform/{dense, norm}, masked_lm/{bias, or embeddings/word if untied}, pooler, next_sentence
    discriminator/{dense, prediction}
    generator, delta: see below
    a task's own heads

A dense layer has `kernel` [in, out] and `bias`; a norm has `scale` and `bias`. Under `layers`, each array has the
layer as its first axis. In memory and in checkpoints the vocabulary is padded; in model files it is not.

In replaced-token detection, two networks read the same embeddings:

    encoder, discriminator   the model, which tells replaced tokens from original ones
    generator/...            the masked LM that makes the replacements, without the embeddings that it shares
    delta/embeddings/...     only with disentangled sharing: what the model adds to each shared table

The shared embeddings are stored once, under `encoder/embeddings`. The functions here take arrays of NumPy or of JAX.
"""

import functools
import logging
import math
import zlib
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from flax import traverse_util

from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import INPUTS
from bertjax.model.heads import PreTraining
from bertjax.model.layers import output_scale

Params = dict[str, Any]

# How the names end of the arrays whose first axis is the vocabulary.
_BY_VOCABULARY = ("embeddings/word", "masked_lm/bias")

# What the two networks share under `encoder/embeddings`, for each kind of sharing. A model may lack some of these.
SHARED = {
    "tied": ("word", "position", "token_type", "norm"),
    "disentangled": ("word", "position"),
}

log = logging.getLogger(__name__)


def flatten(params: Params) -> dict[str, Any]:
    return traverse_util.flatten_dict(params, sep="/")


def unflatten(flat: dict[str, Any]) -> Params:
    return traverse_util.unflatten_dict(flat, sep="/")


def shapes(model: nn.Module, *inputs: str) -> Params:
    """A model's parameters as `ShapeDtypeStruct`s. `inputs` names the [rows, n] arrays that its heads read."""
    batch = {name: jax.ShapeDtypeStruct((1, 1), np.int32) for name in (*INPUTS, *inputs)}
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):  # One row cannot be split.
        params = jax.eval_shape(lambda batch: model.init(jax.random.key(0), batch)["params"], batch)
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)


def pretraining_shapes(config: ModelConfig, next_sentence: bool = True) -> Params:
    return unflatten(flatten(_traced_pretraining_shapes(config, next_sentence)))  # A copy, which the caller may change.


@functools.lru_cache(16)
def _traced_pretraining_shapes(config: ModelConfig, next_sentence: bool) -> Params:
    model = PreTraining(config, Execution(scan=True))  # Scanned, it is quicker to trace.
    if next_sentence:
        return shapes(model, "masked_positions", "cls_positions")
    return shapes(model, "masked_positions")


def initialize(shapes: Params, config: ModelConfig, seed: int) -> Params:
    """NumPy parameters: norm scales of one, biases of zero, and the rest normal, cut at two standard deviations.

    NumPy needs no compilation, and gives the same values on any hardware. A tensor's values depend on its name alone.
    """

    def draw(name: str, shape: tuple[int, ...]) -> np.ndarray:
        if name.endswith("scale"):
            return np.ones(shape, np.float32)
        if name.endswith("bias"):
            return np.zeros(shape, np.float32)
        generator = np.random.default_rng([seed, zlib.crc32(name.encode())])
        values = _truncated_normal(generator, shape)
        values *= config.initializer_range
        if name.endswith(_BY_VOCABULARY):
            values[config.vocab_size :] = 0
        if name.endswith(("output/kernel", "transform/dense/kernel")):
            values *= output_scale(config)
        return values

    return unflatten({name: draw(name, leaf.shape) for name, leaf in flatten(shapes).items()})


def initialize_part(model: nn.Module, part: str, seed: int, *inputs: str) -> Params:
    """Returns NumPy parameters for one part of a model, from that module's own initialisers."""
    batch = {name: np.zeros((1, 1), np.int32) for name in (*INPUTS, *inputs)}
    with jax.set_mesh(None):
        return jax.device_get(jax.jit(lambda: model.init(jax.random.key(seed), batch)["params"][part])())


def start_from(given: Params | None, shapes: Params, config: ModelConfig, seed: int) -> Params:
    """A loaded model's parts where it has them, padded for training, and random ones for the rest."""
    kept = {name: part for name, part in (given or {}).items() if name in shapes}
    fresh = {name: part for name, part in shapes.items() if name not in kept}
    if given and fresh:
        log.info("The initial model has no %s, so those weights start from random values.", ", ".join(fresh))
    return resize_vocabulary(kept, config.padded_vocab_size) | initialize(fresh, config, seed)


def resize_vocabulary(params: Params, size: int) -> Params:
    """NumPy parameters with the vocabulary cut, or padded with zeros, to `size` rows."""
    flat = {name: np.asarray(value) for name, value in flatten(params).items()}
    for name in [name for name in flat if name.endswith(_BY_VOCABULARY)]:
        kept = flat[name][:size]
        padding = np.zeros((size - len(kept), *kept.shape[1:]), kept.dtype)
        flat[name] = np.concatenate([kept, padding])
    return unflatten(flat)


def checksum(params: Params) -> str:
    """Tells one set of NumPy weights from another."""
    value = 0
    for _, array in sorted(flatten(params).items()):
        value = zlib.crc32(np.ascontiguousarray(array).data, value)
    return f"{value:08x}"


def count(params: Params, config: ModelConfig) -> int:
    """The number of parameters, without the vocabulary's padding. Takes arrays or their shapes."""
    total = 0
    for name, leaf in flatten(params).items():
        if name.endswith(_BY_VOCABULARY):
            total += config.vocab_size * math.prod(leaf.shape[1:])
        else:
            total += leaf.size
    return total


def generator_params(params: Params) -> Params:
    """The generator as a whole masked LM."""
    sharing = "disentangled" if "delta" in params else "tied"
    generator = params["generator"]
    own = generator["encoder"].get("embeddings", {})
    return with_embeddings(generator, shared_embeddings(params, sharing) | own)


def discriminator_params(params: Params, detach: Callable[[Any], Any] = lambda table: table) -> Params:
    """The model alone. Parameters of any other objective come back as they are.

    Training passes `stop_gradient` as `detach`, so that under disentangled sharing its loss reaches only the deltas.
    """
    model = {name: part for name, part in params.items() if name not in ("generator", "delta")}
    if "delta" not in params:
        return model
    embeddings = model["encoder"]["embeddings"]
    summed = {name: detach(embeddings[name]) + delta for name, delta in params["delta"]["embeddings"].items()}
    return with_embeddings(model, embeddings | summed)


def shared_embeddings(network: Params, sharing: str) -> Params:
    embeddings = network["encoder"]["embeddings"]
    return {name: value for name, value in embeddings.items() if name in SHARED[sharing]}


def without_shared_embeddings(generator: Params, sharing: str) -> Params:
    """What is stored of a whole generator."""
    embeddings = generator["encoder"]["embeddings"]
    own = {name: value for name, value in embeddings.items() if name not in SHARED[sharing]}
    return with_embeddings(generator, own)


def with_embeddings(network: Params, embeddings: Params) -> Params:
    encoder = {name: part for name, part in network["encoder"].items() if name != "embeddings"}
    if embeddings:  # An empty dict would not survive a checkpoint.
        encoder["embeddings"] = embeddings
    return network | {"encoder": encoder}


def _truncated_normal(generator: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Standard normal values. Any beyond two standard deviations is drawn again."""
    values = generator.standard_normal(math.prod(shape), np.float32)
    outside = np.flatnonzero(np.abs(values) > 2)
    while outside.size:
        values[outside] = generator.standard_normal(outside.size, np.float32)
        outside = outside[np.abs(values[outside]) > 2]
    return values.reshape(shape)
