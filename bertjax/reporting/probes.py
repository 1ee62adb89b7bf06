"""What a run's latest weights make of a few held-out sentences."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from bertjax.interop.bundle import Bundle
from bertjax.model import inspection, parameters
from bertjax.model.heads import PreTraining

_GUESSES, _MAP_TOKENS = 5, 24


@dataclasses.dataclass(frozen=True)
class Sample:
    pieces: list[str]
    guesses: dict[int, list[tuple[str, float]]]  # For each hidden place, the best pieces with their probabilities.


@dataclasses.dataclass(frozen=True)
class Probe:
    samples: list[Sample]
    pieces: list[str]
    attention: np.ndarray  # [layers, heads, pieces, pieces], for the first sentence without masks.


def probe(bundle: Bundle, sentences: Sequence[Sequence[int]]) -> Probe:
    """Hides two pieces of each sentence. A left-to-right model guesses them from the pieces before."""
    config, tokenizer = bundle.config, bundle.tokenizer
    params = parameters.resize_vocabulary(bundle.params, config.padded_vocab_size)
    rows = [[tokenizer.cls_id, *ids[: config.max_position_embeddings - 2], tokenizer.sep_id] for ids in sentences]
    shown = rows[0][:_MAP_TOKENS]
    places = np.array([[len(row) // 3, 2 * len(row) // 3] for row in rows])
    masked = _batch(rows) | {"masked_positions": places - config.causal}
    if not config.causal:
        np.put_along_axis(masked["input_ids"], places, tokenizer.mask_id, axis=1)

    @jax.jit
    def run(params: Any, masked: Any, whole: Any) -> Any:
        logits: Any = PreTraining(config).apply({"params": params}, masked)["masked_lm"]  # type: ignore[call-overload]
        best = jax.lax.top_k(jax.nn.softmax(logits[..., : len(tokenizer)]), _GUESSES)
        return best, inspection.attention_weights(config, params["encoder"], whole)[:, 0]

    (probabilities, ids), attention = jax.device_get(run(params, masked, _batch([shown])))
    samples = [
        Sample(
            tokenizer.tokens(row),
            {
                int(place): list(zip(tokenizer.tokens(ids[at, slot]), probabilities[at, slot].tolist(), strict=True))
                for slot, place in enumerate(places[at])
            },
        )
        for at, row in enumerate(rows)
    ]
    return Probe(samples, tokenizer.tokens(shown), attention)


def _batch(rows: Sequence[Sequence[int]]) -> dict[str, np.ndarray]:
    length = max(map(len, rows))
    real = np.arange(length) < np.array([len(row) for row in rows])[:, None]
    return {
        "input_ids": np.array([np.pad(row, (0, length - len(row))) for row in rows]),
        "token_type_ids": np.zeros(real.shape, int),
        "example_ids": real.astype(int),
        "position_ids": np.arange(length) * real,
    }
