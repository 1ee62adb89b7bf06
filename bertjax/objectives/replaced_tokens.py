"""ELECTRA's objective (Clark et al., 2020): tell the tokens that a small generator has replaced from the original ones.

A batch is masked as for BERT. The generator, a masked LM, fills each masked position with a sample from its own
prediction. The model, which is the discriminator, then judges every token. Both learn at once, and no gradient passes
through a sample. `model/parameters.py` says how they share their embeddings.
"""

import dataclasses
import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from bertjax.data.sampling.recipe import RowRecipe
from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle
from bertjax.model import dropout, parameters, readings
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.heads import PreTraining, TokenDetection
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.objectives.base import MODEL, Objective
from bertjax.text.tokenizer import Tokenizer
from bertjax.training.loss import Loss, RowKeys, Sum, Sums, vocabulary_cross_entropy
from bertjax.training.step_cost import Pass

GENERATOR = "generator"  # The workdir's folder for the finished generator.

_INIT = "generator.init"
# Folded into the generator's dropout keys, or it would drop what the model drops. No layer has this number.
_GENERATOR_SITE = 2**31 - 2

log = logging.getLogger(__name__)


class ReplacedTokens(Objective):
    name = "replaced_tokens"
    keys = ("generator", "discriminator_weight", "z_loss")
    folders = (MODEL, GENERATOR)

    @classmethod
    def companion_names(cls, options: Mapping[str, Any]) -> dict[str, str]:
        return {_INIT: options["generator"]["init"]}

    @property
    def sharing(self) -> str:
        return self.options["generator"]["sharing"]

    @functools.cached_property
    def generator(self) -> ModelConfig:
        if _INIT in self.companions:
            return self.companions[_INIT].config
        return scaled_down(self.model, self.options["generator"]["width"], self.options["generator"]["depth"])

    def check(self) -> None:
        if self.model.causal or self.generator.causal:
            raise UserError("objective=replaced_tokens needs networks that read both ways. Set model.causal=False.")
        if self.sharing not in parameters.SHARED:
            raise UserError(f"generator.sharing={self.sharing!r} is not one of {', '.join(parameters.SHARED)}.")
        if not self.options["discriminator_weight"]:
            raise UserError("With discriminator_weight=0 the model would learn nothing. ELECTRA's weight is 50.")
        if _INIT in self.companions:
            self._check_that_the_embeddings_fit()

    def unused_keys(self) -> dict[str, str]:
        unused = {}
        if self.asked_rows.next_sentence:
            unused["next_sentence"] = "objective=replaced_tokens has no task on pairs"
        if self.options["generator"]["init"]:
            unused["generator.width"] = unused["generator.depth"] = f"{_INIT} brings its own shape"
        return unused

    @property
    def rows(self) -> RowRecipe:
        return dataclasses.replace(self.asked_rows, next_sentence=False)

    @property
    def passes(self) -> Sequence[Pass]:
        return [Pass(self.model, scores_vocabulary=False), Pass(self.generator, name="generator")]

    @property
    def judged_by(self) -> str | None:
        """A new generator makes the task harder as it learns."""
        return "loss" if _INIT in self.companions else None

    @property
    def borrows_embeddings(self) -> bool:
        return _INIT in self.companions

    def shapes(self) -> Params:
        model = self._model_shapes()
        return self._joined(model, self._generator_shapes(), deltas=parameters.shared_embeddings(model, self.sharing))

    def loss(self, execution: Execution) -> Loss:
        return make_loss(self.model, self.generator, execution, self.options["discriminator_weight"], self.z_loss)

    def initial_params(self, given: Params | None, seed: int) -> Params:
        model = parameters.start_from(given, self._model_shapes(), self.model, seed)
        whole_generator = self._initial_generator(seed)
        ours = parameters.shared_embeddings(model, self.sharing)
        theirs = parameters.shared_embeddings(whole_generator, self.sharing)

        # A network that starts from random weights takes the other's embeddings.
        if _INIT not in self.companions:
            if given:
                log.info("The generator starts from random weights. To go on with a trained one, set %s.", _INIT)
            theirs = ours
        elif not given:
            ours = theirs
        elif self.sharing == "tied" and parameters.checksum(ours) != parameters.checksum(theirs):
            log.warning("%s has other embeddings than init. They are tied, so both networks start from init's.", _INIT)
            theirs = ours

        with_shared = parameters.with_embeddings(model, model["encoder"]["embeddings"] | theirs)
        return self._joined(with_shared, whole_generator, deltas=jax.tree.map(np.subtract, ours, theirs))

    def export(self, params: Params, tokenizer: Tokenizer) -> dict[str, Bundle]:
        unpadded = parameters.resize_vocabulary(params, self.model.vocab_size)
        family = self.companions[_INIT].family if _INIT in self.companions else None
        return {
            MODEL: Bundle(self.model, tokenizer, parameters.discriminator_params(unpadded)),
            GENERATOR: Bundle(self.generator, tokenizer, parameters.generator_params(unpadded), family=family),
        }

    def _model_shapes(self) -> Params:
        return parameters.shapes(TokenDetection(self.model, Execution(scan=True)))

    def _generator_shapes(self) -> Params:
        return parameters.pretraining_shapes(self.generator, next_sentence=False)

    def _initial_generator(self, seed: int) -> Params:
        shapes = self._generator_shapes()
        if _INIT in self.companions:
            return parameters.start_from(self.companions[_INIT].params, shapes, self.generator, seed)
        # Drawn under its own name, so that its values are not the model's.
        return parameters.initialize({GENERATOR: shapes}, self.generator, seed)[GENERATOR]

    def _joined(self, model: Params, whole_generator: Params, deltas: Params) -> Params:
        """The two networks as one tree, with the embeddings of `model`. Tied embeddings have no use for `deltas`."""
        params = model | {GENERATOR: parameters.without_shared_embeddings(whole_generator, self.sharing)}
        if self.sharing == "disentangled":
            params["delta"] = {"embeddings": deltas}
        return params

    def _check_that_the_embeddings_fit(self) -> None:
        compared = ["vocab_size", "embedding_width", "position_rows"]
        if self.sharing == "tied":
            compared += ["type_vocab_size", "use_bias"]
        for name in compared:
            theirs, ours = getattr(self.generator, name), getattr(self.model, name)
            if theirs != ours:
                raise UserError(
                    f"{_INIT}={self.companions[_INIT].name} cannot share the model's embeddings: its {name} is "
                    f"{theirs}, and the model's is {ours}. Name the generator that was trained with this model, or "
                    "leave that key empty for a new one."
                )
        if self.generator.max_position_embeddings < self.model.max_position_embeddings:
            raise UserError(
                f"{_INIT}={self.companions[_INIT].name} reads {self.generator.max_position_embeddings} tokens, and the "
                f"model {self.model.max_position_embeddings}. Lower model.max_position_embeddings to match."
            )


def scaled_down(model: ModelConfig, width: float, depth: float) -> ModelConfig:
    """A generator with these shares of the model's width and layers. Its heads keep their size where they can."""
    hidden, layers = round(width * model.hidden_size), round(depth * model.num_hidden_layers)
    if not hidden or not layers:
        raise UserError(
            f"generator.width={width} and generator.depth={depth} give a generator of {layers} layer(s) of width "
            f"{hidden}. They are shares of the model's {model.hidden_size} and {model.num_hidden_layers}; raise them."
        )
    heads = max(hidden // model.head_size, 1)
    if hidden % heads or (model.rotary and hidden // heads % 2):
        raise UserError(
            f"generator.width={width} gives a width of {hidden}, which does not split into {heads} equal head(s). "
            f"Choose a multiple of {1 / model.num_attention_heads:.4g}, which is one head of the model's."
        )
    return dataclasses.replace(
        model,
        hidden_size=hidden,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        intermediate_size=max(round(model.intermediate_size * hidden / model.hidden_size), 1),
        embedding_size=_embedding_size(model, hidden),
    )


def _embedding_size(model: ModelConfig, hidden: int) -> int:
    """Returns the `embedding_size` of a generator of width `hidden`, whose embeddings may be wider."""
    if hidden == model.hidden_size:
        return model.embedding_size
    return 0 if hidden == model.embedding_width else model.embedding_width


@functools.cache  # The same object each time, so that `jit` compiles it once.
def make_loss(
    model: ModelConfig, generator_config: ModelConfig, execution: Execution, weight: float, z_loss: float
) -> Loss:
    masked_lm, detection = PreTraining(generator_config, execution), TokenDetection(model, execution)

    def sums(params: Params, batch: Batch, keys: RowKeys) -> Sums:
        generator_keys = dropout.site(keys.dropout, _GENERATOR_SITE)
        predicted, of_generator = readings.apply(masked_lm, parameters.generator_params(params), batch, generator_keys)
        samples = sample(predicted["masked_lm"], batch["masked_positions"], keys.sampling)

        original = _with_masked_filled(batch, batch["masked_ids"])
        corrupted = _with_masked_filled(batch, samples)
        is_replaced = corrupted != original  # A sample that hits the original piece counts as original.

        model_params = parameters.discriminator_params(params, detach=jax.lax.stop_gradient)
        logits, of_model = readings.apply(detection, model_params, {**batch, "input_ids": corrupted}, keys.dropout)
        found = vocabulary_cross_entropy(
            predicted["masked_lm"], batch["masked_ids"], batch["masked_weights"], "masked_lm_"
        )
        found |= {"encoder": of_model, f"{GENERATOR}/encoder": of_generator}
        return found | _detection_sums(logits, is_replaced, is_real=batch["example_ids"] > 0)

    return Loss(sums, {"masked_lm_loss": 1.0, "replaced_loss": weight}, z_loss=z_loss)


def sample(logits: jax.Array, positions: jax.Array, keys: jax.Array) -> jax.Array:
    """An id for each of `positions` [rows, n], drawn from the softmax of `logits` [rows, n, vocabulary].

    It is the largest logit after Gumbel noise. A draw from the cumulative distribution would need less noise, but
    rounding would change it far more often, and with it the run on another mesh.
    """
    uniform = dropout.uniform(keys, positions, logits.shape[-1])
    return jnp.argmax(jax.lax.stop_gradient(logits) - jnp.log(-jnp.log(uniform)), axis=-1)


def _with_masked_filled(batch: Batch, ids: jax.Array) -> jax.Array:
    """The batch's `input_ids`, with `ids` [rows, predictions] at its masked positions."""
    _, length = batch["input_ids"].shape
    places = jnp.where(batch["masked_weights"] > 0, batch["masked_positions"], length)  # Unused slots fall outside.

    def fill(row: jax.Array, row_places: jax.Array, row_ids: jax.Array) -> jax.Array:
        return row.at[row_places].set(row_ids, mode="drop")

    return jax.vmap(fill)(jnp.asarray(batch["input_ids"], jnp.int32), places, ids)


def _detection_sums(logits: jax.Array, is_replaced: jax.Array, is_real: jax.Array) -> Sums:
    """Returns the discriminator's sums over every token but padding. All three arrays are [rows, length]."""

    def count(condition: jax.Array) -> jax.Array:
        return (condition & is_real).sum(dtype=jnp.float32)

    losses = optax.sigmoid_binary_cross_entropy(logits, is_replaced.astype(jnp.float32))
    is_flagged = logits > 0
    caught = count(is_flagged & is_replaced)
    return {
        "replaced_loss": Sum(jnp.where(is_real, losses, 0).sum(), count(is_real)),
        "replaced_precision": Sum(caught, count(is_flagged)),
        "replaced_recall": Sum(caught, count(is_replaced)),
        "replaced_share": Sum(count(is_replaced), count(is_real)),
    }
