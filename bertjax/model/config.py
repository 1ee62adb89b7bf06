"""What a model is, and how it is executed."""

import dataclasses

from bertjax.errors import UserError

# "gelu" is the tanh form, as in the original's bert_config.json. Hugging Face's "gelu" is our "gelu_erf".
ACTIVATIONS = ("gelu", "gelu_erf", "relu", "silu", "tanh", "linear")
VOCABULARY_MULTIPLE = 128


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
    use_bias: bool = True
    rotary: bool = False  # Rotary positions instead of the learned table.
    rope_theta: float = 10000.0
    local_rope_theta: float = 10000.0
    local_window: int = 0  # Local layers see this many tokens, half on each side. 0 makes every layer global.
    global_every: int = 3  # With a local window, layers 0, n, 2n, ... stay global.

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.type in (int, float):
                may_be_zero = field.name in ("type_vocab_size", "local_window") or field.name.endswith("_prob")
                if not isinstance(value, int | field.type) or not (value >= 0 if may_be_zero else value > 0):
                    raise UserError(f"model.{field.name}={value!r} must be a positive {field.type.__name__}.")
                if field.name.endswith("_prob") and value >= 1:
                    raise UserError(f"model.{field.name}={value} must be below 1.")
        if self.hidden_size % self.num_attention_heads or (self.rotary and self.head_size % 2):
            raise UserError(
                f"model.hidden_size={self.hidden_size} does not split into model.num_attention_heads="
                f"{self.num_attention_heads} heads of equal{' and even' * self.rotary} size."
            )
        if self.hidden_act not in ACTIVATIONS:
            raise UserError(f"model.hidden_act={self.hidden_act!r} is not one of {', '.join(ACTIVATIONS)}.")

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @property
    def padded_vocab_size(self) -> int:
        """Rows of the embedding table in memory, so that it splits over any mesh."""
        return self.vocab_size + -self.vocab_size % VOCABULARY_MULTIPLE

    def window(self, layer: int) -> int:
        """How far a layer attends to each side, or 0 for no limit."""
        return self.local_window // 2 if layer % self.global_every else 0

    def check_length(self, length: int, key: str) -> None:
        if length > self.max_position_embeddings:
            raise UserError(
                f"{key}={length} is longer than model.max_position_embeddings={self.max_position_embeddings}. "
                "Shorten it, or use a model with more positions."
            )

    def training_flops(self, tokens: float, token_pairs: float, predictions: float) -> float:
        """Matrix-product FLOPs of a forward and backward pass. `token_pairs` sums each example's length squared."""
        hidden, layers = self.hidden_size, self.num_hidden_layers
        dense = 4 * hidden**2 + (3 if self.gated else 2) * hidden * self.intermediate_size
        windows = [self.window(layer) for layer in range(layers)]
        attended = sum(min(token_pairs, 2 * window * tokens) if window else token_pairs for window in windows)
        return 6 * (layers * dense * tokens + 2 * hidden * attended + predictions * hidden * (hidden + self.vocab_size))


@dataclasses.dataclass(frozen=True)
class Execution:
    """Choices that change speed and memory, and the result only by rounding."""

    dtype: str = "float32"  # Of matrix products. Parameters, norms, softmax and loss are always float32.
    attention: str = "plain"
    remat: bool = False
    scan: bool = False  # Compile one layer and loop over it.

    @classmethod
    def on(cls, platform: str, precision: str = "auto", remat: bool = False) -> "Execution":
        """The defaults for "cpu", "gpu" or "tpu"."""
        if precision == "auto":
            precision = "float32" if platform == "cpu" else "bfloat16"
        # A scan copies all that it stores for the backward pass. Only the TPU's compiler is slow enough to need one.
        return cls(dtype=precision, remat=remat, scan=platform == "tpu")
