"""The shapes of our parameters, worked out without JAX so that loading a model need not import it."""

from bertjax.model.config import ModelConfig

Shape = tuple[int, ...]
Shapes = dict[str, Shape]  # By flat name, such as "pooler/kernel".

LAYERS = "encoder/layers/"  # Under it, each array has the layer as its first axis.
WORD_TABLE = "encoder/embeddings/word"
RELATIVE_TABLE = "encoder/relative/table"
BY_VOCABULARY = (WORD_TABLE, "masked_lm/bias")  # These have a row for each piece.


def encoder(config: ModelConfig) -> Shapes:
    shapes = _embeddings(config) | _relative(config)
    for name, shape in _layer(config).items():
        shapes[LAYERS + name] = (config.stored_layers, *shape)
    return shapes


def pretraining_heads(config: ModelConfig) -> Shapes:
    hidden = config.hidden_size
    return {
        **dense("transform/dense", hidden, config.embedding_width, config.use_bias),
        **norm("transform/norm", config.embedding_width, config.use_bias),
        "masked_lm/bias": (config.vocab_size,),
        **dense("pooler", hidden, hidden),
        **dense("next_sentence", hidden, 2),
    }


def standard(config: ModelConfig, outputs: int) -> Shapes:
    """The encoder and every head of BERT's. `outputs` is the width of the classifier."""
    return {
        **encoder(config),
        **pretraining_heads(config),
        **dense("classifier", config.hidden_size, outputs),
        **dense("span", config.hidden_size, 2),
    }


def dense(name: str, inputs: int, outputs: int, use_bias: bool = True) -> Shapes:
    shapes: Shapes = {f"{name}/kernel": (inputs, outputs)}
    if use_bias:
        shapes[f"{name}/bias"] = (outputs,)
    return shapes


def norm(name: str, width: int, use_bias: bool = True) -> Shapes:
    shapes: Shapes = {f"{name}/scale": (width,)}
    if use_bias:
        shapes[f"{name}/bias"] = (width,)
    return shapes


def _embeddings(config: ModelConfig) -> Shapes:
    width = config.embedding_width
    shapes: Shapes = {WORD_TABLE: (config.vocab_size, width)}
    if config.position_rows:
        shapes["encoder/embeddings/position"] = (config.position_rows, width)
    if config.type_vocab_size:
        shapes["encoder/embeddings/token_type"] = (config.type_vocab_size, width)
    shapes |= norm("encoder/embeddings/norm", width, config.use_bias)
    if config.embedding_size:
        shapes |= dense("encoder/embeddings/projection", width, config.hidden_size, config.use_bias)
    return shapes


def _relative(config: ModelConfig) -> Shapes:
    if config.relative_attention == "scalar":
        return {RELATIVE_TABLE: (config.relative_buckets, config.num_attention_heads)}
    if config.relative_attention == "disentangled":
        table: Shapes = {RELATIVE_TABLE: (config.relative_buckets, config.hidden_size)}
        return table | norm("encoder/relative/norm", config.hidden_size, config.use_bias)
    return {}


def _layer(config: ModelConfig) -> Shapes:
    hidden, inner, use_bias = config.hidden_size, config.intermediate_size, config.use_bias
    shapes = norm("attention_norm", hidden, use_bias)
    shapes |= dense("output", inner, hidden, use_bias)
    shapes |= norm("output_norm", hidden, use_bias)
    for name in ("query", "key", "value", "attention_output"):
        shapes |= dense(name, hidden, hidden, use_bias)
    shapes |= dense("intermediate", hidden, inner, use_bias)
    if config.gated:
        shapes |= dense("gate", hidden, inner, use_bias)
    return shapes
