"""What each format calls our parameters, and how it lays them out."""

from collections.abc import Iterator
from typing import NamedTuple

from bertjax.model.config import ModelConfig

Shape = tuple[int, ...]

LAYERS = "encoder/layers/"


class Tensor(NamedTuple):
    """One stored array."""

    name: str
    parts: tuple[str, ...]  # Our names for it. Several are joined along their last axis.
    layer: int | None = None  # Its index in our stacked arrays.
    transposed: bool = False


def shapes(config: ModelConfig, labels: int) -> dict[str, Shape]:
    """The shape of every parameter that a model with this config could have, heads included."""
    hidden, inner = config.hidden_size, config.intermediate_size

    def dense(name: str, inputs: int, outputs: int, bias: bool = config.use_bias) -> dict[str, Shape]:
        return {f"{name}/kernel": (inputs, outputs)} | ({f"{name}/bias": (outputs,)} if bias else {})

    def norm(name: str) -> dict[str, Shape]:
        return {f"{name}/{leaf}": (hidden,) for leaf in ("scale", "bias")[: 1 + config.use_bias]}

    layer = norm("attention_norm") | dense("output", inner, hidden) | norm("output_norm")
    for name in ("query", "key", "value", "attention_output"):
        layer |= dense(name, hidden, hidden)
    for name in ("intermediate", "gate")[: 1 + config.gated]:
        layer |= dense(name, hidden, inner)
    tables = {
        "word": config.vocab_size,
        "position": 0 if config.rotary else config.max_position_embeddings,
        "token_type": config.type_vocab_size,
    }
    return {
        **{f"encoder/embeddings/{name}": (rows, hidden) for name, rows in tables.items() if rows},
        **norm("encoder/embeddings/norm"),
        **{LAYERS + name: (config.num_hidden_layers, *shape) for name, shape in layer.items()},
        **dense("transform/dense", hidden, hidden),
        **norm("transform/norm"),
        "masked_lm/bias": (config.vocab_size,),
        **dense("pooler", hidden, hidden, bias=True),
        **dense("next_sentence", hidden, 2, bias=True),
        **dense("classifier", hidden, labels, bias=True),
        **dense("span", hidden, 2, bias=True),
    }


_BERT_LAYER = {
    "query": "attention.self.query",
    "key": "attention.self.key",
    "value": "attention.self.value",
    "attention_output": "attention.output.dense",
    "attention_norm": "attention.output.LayerNorm",
    "intermediate": "intermediate.dense",
    "output": "output.dense",
    "output_norm": "output.LayerNorm",
}
_TABLES = ("word", "position", "token_type")


def bert(config: ModelConfig) -> Iterator[Tensor]:
    """transformers' BERT classes."""
    for table in _TABLES:
        yield Tensor(f"bert.embeddings.{table}_embeddings.weight", (f"encoder/embeddings/{table}",))
    yield from _torch("bert.embeddings.LayerNorm", "encoder/embeddings/norm")
    for layer in range(config.num_hidden_layers):
        for ours, theirs in _BERT_LAYER.items():
            yield from _torch(f"bert.encoder.layer.{layer}.{theirs}", LAYERS + ours, layer)
    yield from _torch("bert.pooler.dense", "pooler")
    yield from _torch("cls.predictions.transform.dense", "transform/dense")
    yield from _torch("cls.predictions.transform.LayerNorm", "transform/norm")
    yield Tensor("cls.predictions.bias", ("masked_lm/bias",))
    yield from _torch("cls.seq_relationship", "next_sentence")
    yield from _torch("classifier", "classifier")
    yield from _torch("qa_outputs", "span")


def modernbert(config: ModelConfig, span: bool) -> Iterator[Tensor]:
    """transformers' ModernBERT classes, all of whose task heads are called `classifier`."""
    yield Tensor("model.embeddings.tok_embeddings.weight", ("encoder/embeddings/word",))
    yield Tensor("model.embeddings.norm.weight", ("encoder/embeddings/norm/scale",))
    matrices = {
        "attn.Wqkv": ("query", "key", "value"),
        "attn.Wo": ("attention_output",),
        "mlp.Wi": ("intermediate", "gate"),
        "mlp.Wo": ("output",),
    }
    for layer in range(config.num_hidden_layers):
        for theirs, ours in matrices.items():
            parts = tuple(f"{LAYERS}{name}/kernel" for name in ours)
            yield Tensor(f"model.layers.{layer}.{theirs}.weight", parts, layer, transposed=True)
        yield Tensor(f"model.layers.{layer}.mlp_norm.weight", (LAYERS + "attention_norm/scale",), layer)
        following = f"layers.{layer + 1}.attn_norm" if layer + 1 < config.num_hidden_layers else "final_norm"
        yield Tensor(f"model.{following}.weight", (LAYERS + "output_norm/scale",), layer)
    yield Tensor("head.dense.weight", ("transform/dense/kernel",), transposed=True)
    yield Tensor("head.norm.weight", ("transform/norm/scale",))
    yield Tensor("decoder.bias", ("masked_lm/bias",))
    yield from _torch("classifier", "span" if span else "classifier")


def tf1(config: ModelConfig) -> Iterator[Tensor]:
    """google-research/bert."""

    def module(theirs: str, ours: str, layer: int | None = None) -> Iterator[Tensor]:
        leaves = {"gamma": "scale", "beta": "bias"} if ours.endswith("norm") else {"kernel": "kernel", "bias": "bias"}
        for their_leaf, leaf in leaves.items():
            yield Tensor(f"{theirs}/{their_leaf}", (f"{ours}/{leaf}",), layer)

    for table in _TABLES:
        yield Tensor(f"bert/embeddings/{table}_embeddings", (f"encoder/embeddings/{table}",))
    yield from module("bert/embeddings/LayerNorm", "encoder/embeddings/norm")
    for layer in range(config.num_hidden_layers):
        for ours, theirs in _BERT_LAYER.items():
            yield from module(f"bert/encoder/layer_{layer}/{theirs.replace('.', '/')}", LAYERS + ours, layer)
    yield from module("bert/pooler/dense", "pooler")
    yield from module("cls/predictions/transform/dense", "transform/dense")
    yield from module("cls/predictions/transform/LayerNorm", "transform/norm")
    yield Tensor("cls/predictions/output_bias", ("masked_lm/bias",))
    for scope, ours in {"cls/seq_relationship/": "next_sentence", "": "classifier", "cls/squad/": "span"}.items():
        yield Tensor(f"{scope}output_weights", (f"{ours}/kernel",), transposed=True)
        yield Tensor(f"{scope}output_bias", (f"{ours}/bias",))


def native(config: ModelConfig) -> Iterator[Tensor]:
    """Our own names, for a model that no transformers class can express. A task's head may have any shape."""
    return (Tensor(name, (name,)) for name in shapes(config, 1) if not name.startswith(("classifier/", "span/")))


def _torch(theirs: str, ours: str, layer: int | None = None) -> Iterator[Tensor]:
    is_norm = ours.endswith("norm")
    yield Tensor(f"{theirs}.weight", (f"{ours}/{'scale' if is_norm else 'kernel'}",), layer, transposed=not is_norm)
    yield Tensor(f"{theirs}.bias", (f"{ours}/bias",), layer)
