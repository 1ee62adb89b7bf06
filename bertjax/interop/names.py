"""What a format calls our parameters, and how it lays them out. One list of `Tensor`s serves import and export.

Each family has a list of its own. Here are the pieces that they share, and the list for TF1 checkpoints.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from bertjax.interop.shapes import LAYERS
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
