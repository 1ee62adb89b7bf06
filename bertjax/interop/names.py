"""Our parameters' shapes, and what each format calls them. One list of `Tensor`s serves import and export.

Each family has a list of its own. Here are the pieces that they share, and the list for TF1 checkpoints.

The shapes are worked out by hand, so that loading a model need not import JAX.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bertjax.model.config import ModelConfig

EMBEDDING_TABLES = ("word", "position", "token_type")
# Our name for each module of a layer, and BERT's.
BERT_LAYER = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "intermediate": "intermediate.dense",
    "output": "output.dense",
    "output_norm": "output.LayerNorm",
}

Shape = tuple[int, ...]
Shapes = dict[str, Shape]  # By flat name, such as "pooler/kernel".
LAYERS = "encoder/layers/"  # Under it, each array has the layer as its first axis.
WORD_TABLE = "encoder/embeddings/word"
RELATIVE_TABLE = "encoder/relative/table"
OUTPUT_TABLE = "masked_lm/embeddings/word"  # Of an untied head.
OUTPUT_BIAS = "masked_lm/bias"
BY_VOCABULARY = (WORD_TABLE, OUTPUT_TABLE, OUTPUT_BIAS)  # These have a row for each piece.


class Tensor(NamedTuple):
    """One stored array."""

    name: str
    parameters: tuple[str, ...]  # Our flat names for it. Several are joined along their last axis.
    layer: int | None = None  # Its index in our stacked arrays.
    transposed: bool = False

    @property
    def part(self) -> str:
        """The top-level key of our parameters that it belongs to: "encoder", or a head."""
        part, _, _ = self.parameters[0].partition("/")
        return part


def torch_module(theirs: str, ours: str, layer: int | None = None) -> Iterator[Tensor]:
    """The weight and bias of a PyTorch LayerNorm, if our name ends in "norm", or else of a Linear."""
    if ours.endswith("norm"):
        yield Tensor(f"{theirs}.weight", (f"{ours}/scale",), layer)
    else:
        yield Tensor(f"{theirs}.weight", (f"{ours}/kernel",), layer, transposed=True)
    yield Tensor(f"{theirs}.bias", (f"{ours}/bias",), layer)


def torch_embeddings(theirs: str, config: ModelConfig) -> Iterator[Tensor]:
    """The tables that the config has, and their norm, as BERT names them inside the module `theirs`."""
    rows = {"word": config.vocab_size, "position": config.position_rows, "token_type": config.type_vocab_size}
    for table in EMBEDDING_TABLES:
        if rows[table]:
            yield Tensor(f"{theirs}.{table}_embeddings.weight", (f"encoder/embeddings/{table}",))
    yield from torch_module(f"{theirs}.LayerNorm", "encoder/embeddings/norm")


def torch_layers(theirs: str, config: ModelConfig, modules: Mapping[str, str] = BERT_LAYER) -> Iterator[Tensor]:
    """The blocks in the PyTorch list `theirs`. `modules` has the name in a block for each of our own."""
    for layer in range(config.stored_layers):
        for ours, module in modules.items():
            yield from torch_module(f"{theirs}.{layer}.{module}", LAYERS + ours, layer)


def torch_joined(theirs: str, ours: tuple[str, ...], layer: int, config: ModelConfig) -> Iterator[Tensor]:
    """A Linear of a block that holds our dense layers side by side, with a bias if they have any."""
    yield Tensor(f"{theirs}.weight", tuple(f"{LAYERS}{name}/kernel" for name in ours), layer, transposed=True)
    if config.has_bias(ours[0]):
        yield Tensor(f"{theirs}.bias", tuple(f"{LAYERS}{name}/bias" for name in ours), layer)


def tf1(config: ModelConfig) -> Iterator[Tensor]:
    """The variables of google-research/bert."""
    for table in EMBEDDING_TABLES:
        yield Tensor(f"bert/embeddings/{table}_embeddings", (f"encoder/embeddings/{table}",))
    yield from _tf1_module("bert/embeddings/LayerNorm", "encoder/embeddings/norm")
    for layer in range(config.num_hidden_layers):
        for ours, theirs in BERT_LAYER.items():
            scope = theirs.replace(".", "/")
            yield from _tf1_module(f"bert/encoder/layer_{layer}/{scope}", LAYERS + ours, layer)
    yield from _tf1_module("bert/pooler/dense", "pooler")
    yield from _tf1_module("cls/predictions/transform/dense", "transform/dense")
    yield from _tf1_module("cls/predictions/transform/LayerNorm", "transform/norm")
    yield Tensor("cls/predictions/output_bias", ("masked_lm/bias",))
    yield from _tf1_output("cls/seq_relationship/", "next_sentence")
    yield from _tf1_output("", "classifier")
    yield from _tf1_output("cls/squad/", "span")


def encoder_shapes(config: ModelConfig) -> Shapes:
    shapes = _embeddings(config) | _relative(config)
    for name, shape in _layer(config).items():
        shapes[LAYERS + name] = (config.stored_layers, *shape)
    return shapes


def pretraining_head_shapes(config: ModelConfig) -> Shapes:
    hidden = config.hidden_size
    masked_lm = {
        **dense_shapes("transform/dense", hidden, config.embedding_width, config.use_bias),
        **norm_shapes("transform/norm", config.embedding_width, config.use_bias),
        OUTPUT_BIAS: (config.vocab_size,),
    }
    if config.untied_head:
        masked_lm = {OUTPUT_TABLE: (config.vocab_size, hidden)}
    return masked_lm | dense_shapes("pooler", hidden, hidden) | dense_shapes("next_sentence", hidden, 2)


def standard_shapes(config: ModelConfig, outputs: int) -> Shapes:
    """The encoder and every head of BERT's. `outputs` is the width of the classifier."""
    return {
        **encoder_shapes(config),
        **pretraining_head_shapes(config),
        **dense_shapes("classifier", config.hidden_size, outputs),
        **dense_shapes("span", config.hidden_size, 2),
    }


def dense_shapes(name: str, inputs: int, outputs: int, use_bias: bool = True) -> Shapes:
    shapes: Shapes = {f"{name}/kernel": (inputs, outputs)}
    if use_bias:
        shapes[f"{name}/bias"] = (outputs,)
    return shapes


def norm_shapes(name: str, width: int, use_bias: bool = True) -> Shapes:
    shapes: Shapes = {f"{name}/scale": (width,)}
    if use_bias:
        shapes[f"{name}/bias"] = (width,)
    return shapes


def _tf1_module(theirs: str, ours: str, layer: int | None = None) -> Iterator[Tensor]:
    if ours.endswith("norm"):
        yield Tensor(f"{theirs}/gamma", (f"{ours}/scale",), layer)
        yield Tensor(f"{theirs}/beta", (f"{ours}/bias",), layer)
    else:
        yield Tensor(f"{theirs}/kernel", (f"{ours}/kernel",), layer)
        yield Tensor(f"{theirs}/bias", (f"{ours}/bias",), layer)


def _tf1_output(scope: str, ours: str) -> Iterator[Tensor]:
    yield Tensor(f"{scope}output_weights", (f"{ours}/kernel",), transposed=True)
    yield Tensor(f"{scope}output_bias", (f"{ours}/bias",))


def _embeddings(config: ModelConfig) -> Shapes:
    width = config.embedding_width
    shapes: Shapes = {WORD_TABLE: (config.vocab_size, width)}
    if config.position_rows:
        shapes["encoder/embeddings/position"] = (config.position_rows, width)
    if config.type_vocab_size:
        shapes["encoder/embeddings/token_type"] = (config.type_vocab_size, width)
    shapes |= norm_shapes("encoder/embeddings/norm", width, config.use_bias)
    if config.embedding_size:
        shapes |= dense_shapes("encoder/embeddings/projection", width, config.hidden_size, config.use_bias)
    return shapes


def _relative(config: ModelConfig) -> Shapes:
    if config.relative_attention == "scalar":
        return {RELATIVE_TABLE: (config.relative_buckets, config.num_attention_heads)}
    if config.relative_attention == "disentangled":
        table: Shapes = {RELATIVE_TABLE: (config.relative_buckets, config.hidden_size)}
        return table | norm_shapes("encoder/relative/norm", config.hidden_size, config.use_bias)
    return {}


def _layer(config: ModelConfig) -> Shapes:
    hidden, inner, use_bias = config.hidden_size, config.intermediate_size, config.use_bias
    shapes = norm_shapes("attention_norm", hidden, use_bias)
    shapes |= dense_shapes("output", inner, hidden, config.has_bias("output"))
    shapes |= norm_shapes("output_norm", hidden, use_bias)
    for name in ("query", "key", "value", "attention_output"):
        width = config.key_value_width if name in ("key", "value") else hidden
        shapes |= dense_shapes(name, hidden, width, config.has_bias(name))
    shapes |= dense_shapes("intermediate", hidden, inner, config.has_bias("intermediate"))
    if config.gated:
        shapes |= dense_shapes("gate", hidden, inner, config.has_bias("gate"))
    return shapes
