"""What a model and its head are, and how they are executed."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from bertjax.errors import UserError

# "gelu" is the tanh form, as in the original's bert_config.json. Hugging Face's "gelu" is our "gelu_erf".
ACTIVATIONS = ("gelu", "gelu_erf", "relu", "silu", "tanh", "linear")
RELATIVE_ATTENTIONS = ("none", "scalar", "disentangled")  # See `relative.py`.
PRECISIONS = ("float32", "bfloat16")
VOCABULARY_MULTIPLE = 128
_CHOICES = {"hidden_act": ACTIVATIONS, "pooler_act": ACTIVATIONS, "relative_attention": RELATIVE_ATTENTIONS}
_MAY_BE_ZERO = ("type_vocab_size", "local_window", "embedding_size", "position_offset", "key_value_heads")

# The values of `head.pooling`, each with sentence-transformers' name for it.
# "late" is EuroBERT's: the mean is taken after the pooler, and so is the plain mean where there is no pooler.
POOLINGS = {"cls": "cls", "mean": "mean", "last": "lasttoken", "late": "mean"}
AUTO = "auto"  # The task chooses the pooling, from the starting model.
# The paper's Table 7, as slices of the blocks' outputs. A model with fewer than four blocks gives all that it has.
SEVERAL_LAYERS = {"sum_last_four": slice(-4, None), "concat_last_four": slice(-4, None), "sum_all": slice(None)}
ONE_LAYER = {"last": -1, "second_to_last": -2, "embeddings": 0}


@dataclasses.dataclass(frozen=True)
class ModelConfig:
    """The fields of bert_config.json with BERT-Base's values, then the variants, all off by default."""

    vocab_size: int = 30522
    hidden_size: int = 768
    num_hidden_layers: int = 12
    num_attention_heads: int = 12
    intermediate_size: int = 3072
    hidden_act: str = "gelu"
    hidden_dropout_prob: float = 0.1
    attention_probs_dropout_prob: float = 0.1
    max_position_embeddings: int = 512
    type_vocab_size: int = 2  # 0 leaves out the table.
    initializer_range: float = 0.02
    layer_norm_eps: float = 1e-12

    causal: bool = False  # Attend only to the left.
    pre_norm: bool = False
    gated: bool = False  # The feed-forward activation is multiplied by a second projection.
    use_bias: bool = True  # False leaves out the biases of the encoder and the masked-LM transform, the norms' too.
    intermediate_bias: bool = True  # False leaves out those of the feed-forward's first projections.
    projection_bias: bool = True  # False leaves out those of a block's other dense layers.
    rotary: bool = False  # Rotary positions instead of the learned table.
    rope_theta: float = 10000.0
    local_rope_theta: float = 10000.0
    local_window: int = 0  # Local layers see this many tokens, half on each side. 0 makes every layer global.
    global_every: int = 3  # With a local window, layers 0, n, 2n, ... stay global.

    embedding_size: int = 0  # The tables' own width, from which a dense layer leads to `hidden_size`. 0 for neither.
    shared_layers: bool = False  # One block's parameters serve at every depth.
    absolute_positions: bool = True  # False leaves out the learned table, as `rotary` does.
    position_offset: int = 0  # Rows of that table before the first token's, on top of `max_position_embeddings`.
    relative_attention: str = "none"
    relative_buckets: int = 32  # For both directions together.
    relative_distance: int = 128  # Keys this far away or more share the last bucket of their direction.
    attention_output_dropout: bool = True  # Whether `hidden_dropout_prob` applies after attention too.
    attention_output_dropout_prob: float = 0.0  # Above 0, the rate there in its place, as ModernBERT was trained.
    pooler_act: str = "tanh"  # Of the dense layer between an example's vector and its classifier.

    rms_norm: bool = False  # The norms scale their input without taking away its mean.
    key_value_heads: int = 0  # Fewer than the queries' heads, which then share them in groups. 0 for as many.
    embedding_norm: bool = True  # False, with `pre_norm`, adds the first update to the embeddings before their norm.
    untied_head: bool = False  # The masked-LM head is one table of its own, with no transform and no bias.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type in (int, float):
                _check_number(field.name, getattr(self, field.name), field.type)
        odd_rotary_heads = self.rotary and self.head_size % 2  # Rotary positions turn features in pairs.
        if self.hidden_size % self.num_attention_heads or odd_rotary_heads:
            needed = "equal and even" if self.rotary else "equal"
            raise UserError(
                f"model.hidden_size={self.hidden_size} does not split into model.num_attention_heads="
                f"{self.num_attention_heads} heads of {needed} size."
            )
        if self.key_value_heads and (self.num_attention_heads % self.key_value_heads or self.has_attention_bias):
            raise UserError(
                f"model.key_value_heads={self.key_value_heads} must divide model.num_attention_heads="
                f"{self.num_attention_heads}, and needs model.relative_attention=none."
            )
        if not self.embedding_norm and (self.embedding_size or not self.pre_norm):
            raise UserError("model.embedding_norm=False needs model.pre_norm=True and model.embedding_size=0.")
        for name, choices in _CHOICES.items():
            if getattr(self, name) not in choices:
                raise UserError(f"model.{name}={getattr(self, name)!r} is not one of {', '.join(choices)}.")
        exact_distances = self.relative_buckets // 4
        if self.relative_buckets % 4 or not 2 <= exact_distances < self.relative_distance - 1:
            raise UserError(
                f"model.relative_buckets={self.relative_buckets} must be a multiple of 4 from 8 up, and "
                f"model.relative_distance={self.relative_distance} at least 2 more than a quarter of it."
            )

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def key_value_width(self) -> int:
        return self.head_size * (self.key_value_heads or self.num_attention_heads)

    @property
    def embedding_width(self) -> int:
        return self.embedding_size or self.hidden_size

    @property
    def position_rows(self) -> int:
        """Returns the number of rows in the learned position table, or 0 if there is none."""
        if self.rotary or not self.absolute_positions:
            return 0
        return self.position_offset + self.max_position_embeddings

    @property
    def stored_layers(self) -> int:
        """How many blocks have parameters of their own."""
        return 1 if self.shared_layers else self.num_hidden_layers

    @property
    def has_attention_bias(self) -> bool:
        """Whether anything is added to attention's scores, which no kernel can do."""
        return self.relative_attention != "none"

    @property
    def padded_vocab_size(self) -> int:
        """Rows of the embedding table in memory, so that it splits over any mesh."""
        return self.vocab_size + -self.vocab_size % VOCABULARY_MULTIPLE

    def has_bias(self, name: str) -> bool:
        """Whether the block's dense layer of that name adds a bias."""
        return self.use_bias and (self.intermediate_bias if name in ("intermediate", "gate") else self.projection_bias)

    def window(self, layer: int) -> int:
        """How far a layer attends to each side, or 0 for no limit."""
        is_global = layer % self.global_every == 0
        return 0 if is_global else self.local_window // 2

    def check_length(self, length: int, key: str) -> None:
        if length > self.max_position_embeddings:
            raise UserError(
                f"{key}={length} is longer than model.max_position_embeddings={self.max_position_embeddings}. "
                "Shorten it, or use a model with more positions."
            )

    def training_flops(self, tokens: float, token_pairs: float, predictions: float) -> float:
        """Matmul FLOPs of a forward and backward pass. `token_pairs` sums each example's length squared."""
        hidden, layers = self.hidden_size, self.num_hidden_layers
        feed_forward_matrices = 3 if self.gated else 2
        layer_weights = hidden * (
            2 * hidden + 2 * self.key_value_width + feed_forward_matrices * self.intermediate_size
        )

        attended_pairs: float = 0
        for layer in range(layers):
            window = self.window(layer)
            attended_pairs += min(token_pairs, 2 * window * tokens) if window else token_pairs

        # Multiply-adds of the forward pass. Each is two FLOPs, and the backward pass does twice as many.
        dense = layers * layer_weights * tokens
        attention = 2 * hidden * attended_pairs
        if self.embedding_size:
            dense += self.embedding_size * hidden * tokens
        if self.relative_attention == "disentangled":
            # Each query and each key meets every bucket. Projecting the buckets, once for a whole batch, is left out.
            attention += layers * 2 * hidden * self.relative_buckets * tokens
        masked_lm_head = predictions * self.embedding_width * (hidden + self.vocab_size)
        if self.untied_head:
            masked_lm_head = predictions * hidden * self.vocab_size
        return 6 * (dense + attention + masked_lm_head)


@dataclasses.dataclass(frozen=True)
class Execution:
    """Choices that change speed and memory, and the result only by rounding."""

    dtype: str = "float32"  # Of matmuls. Parameters, norms, softmax and loss are always float32.
    attention: str = "plain"  # Or another implementation that `attention.attend` takes.
    remat: bool = False  # Compute each layer again in the backward pass, instead of storing its values.
    scan: bool = False  # Compile one layer and loop over it.
    platform: str = "cpu"  # Whose compiler builds the step. The estimate of memory depends on it.
    overlaps_collectives: bool = False  # Whether a TPU's compiler is told to compute while data moves between chips.
    one_hot_gradient: bool = False  # Whether the embeddings' gradient is a product with a one-hot matrix, or a scatter.
    # In a step with several networks, such as a generator or a teacher: each that has another attention, with that.
    other_attention: tuple[tuple[ModelConfig, str], ...] = ()

    @classmethod
    def on(cls, platform: str, precision: str = "auto", remat: bool = False) -> "Execution":
        """The defaults for "cpu", "gpu" or "tpu"."""
        if precision == "auto":
            precision = "float32" if platform == "cpu" else "bfloat16"
        attention = "tiles" if platform == "cpu" else "plain"  # An accelerator's kernels have to be tried first.
        # A scan copies all that it stores for the backward pass. Only the TPU's compiler is slow enough to need one.
        return cls(dtype=precision, attention=attention, remat=remat, scan=platform == "tpu", platform=platform)

    def with_attention(self, by_network: Mapping[ModelConfig, str]) -> "Execution":
        """Gives each network its own attention. The first one's also serves any that is not named."""
        first = next(iter(by_network.values()))
        others = tuple((network, name) for network, name in by_network.items() if name != first)
        return dataclasses.replace(self, attention=first, other_attention=others)

    def of(self, network: ModelConfig) -> "Execution":
        """How one of the step's networks is executed."""
        attention = dict(self.other_attention).get(network, self.attention)
        return dataclasses.replace(self, attention=attention, other_attention=())


@dataclasses.dataclass(frozen=True)
class Head:
    """What a task puts on the encoder: a dense layer of `size` outputs, a `layer` of its own, or nothing."""

    size: int | None = None
    pools: bool = True  # Whether there is one output for each example, or else one for each token.
    name: str = "classifier"  # Of the layer's parameters.
    has_dropout: bool = True
    # A Flax module, in place of the dense layer. It is called with the vectors [rows, examples or length, hidden], and
    # keeps their first two axes.
    layer: Any = None
    outputs: tuple[str, ...] = ("logits",)  # Their names in an ONNX file. Several are the columns of the last axis.

    @property
    def has_weights(self) -> bool:
        return self.size is not None or self.layer is not None


@dataclasses.dataclass(frozen=True)
class HeadOptions:
    """The `head.*` keys. The defaults are the paper's fine-tuning, and transformers'."""

    pooling: str = "cls"  # How an example becomes one vector, in a head that pools.
    mean_layer: bool = (
        False  # Whether the encoder's last layer gives every token the mean. See `interop/mean_layer.py`.
    )
    features: str = "last"
    freeze_encoder: bool = False
    bilstm_layers: int = 0
    bilstm_size: int = 768  # Both directions together.
    dropout: float = 0.1

    def __post_init__(self) -> None:
        for name, allowed in (("pooling", (*POOLINGS, AUTO)), ("features", (*ONE_LAYER, *SEVERAL_LAYERS))):
            if getattr(self, name) not in allowed:
                raise UserError(f"head.{name}={getattr(self, name)!r} is not one of {', '.join(allowed)}.")
        if self.bilstm_size < 2 or self.bilstm_size % 2:
            raise UserError(f"head.bilstm_size={self.bilstm_size} must be even, as each direction gets half.")
        if self.dropout >= 1:
            raise UserError(f"head.dropout={self.dropout} must be below 1.")


def _check_number(name: str, value: Any, kind: Any) -> None:
    """Refuses a field that is out of range. `kind` is `int` or `float`, and an int will do for a float."""
    is_probability = name.endswith("_prob")
    may_be_zero = is_probability or name in _MAY_BE_ZERO
    is_number = isinstance(value, int | kind)
    if not (is_number and (value > 0 or (may_be_zero and value == 0))):
        raise UserError(f"model.{name}={value!r} must be a positive {kind.__name__}.")
    if is_probability and value >= 1:
        raise UserError(f"model.{name}={value} must be below 1.")
