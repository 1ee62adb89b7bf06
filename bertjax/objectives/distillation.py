"""Trains the model, as a student, to imitate a teacher that has the same vocabulary. There are two methods.

    "outputs"     DistilBERT's (Sanh et al., 2019): the teacher's predictions, the masked words, and the direction of
                  the teacher's last hidden states.
    "relations"   MiniLMv2's (Wang et al., 2021): how the tokens of an example relate to each other in one layer's
                  queries, in its keys and in its values. Those are matrices of tokens by tokens, whatever the widths.

The teacher runs without dropout. Its parameters are the constants under `teacher`.
"""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from bertjax.data.sampling.recipe import EVAL_LENGTH, RowRecipe
from bertjax.errors import UserError
from bertjax.model import heads, parameters, readings
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.encoder import Encoder
from bertjax.model.layers import Batch, gather
from bertjax.model.parameters import Params
from bertjax.model.pattern import MASKED_SCORE
from bertjax.objectives.base import Companion, Objective
from bertjax.training.loss import Loss, RowKeys, Sum, Sums, vocabulary_cross_entropy
from bertjax.training.step_cost import Pass

TEACHER = "teacher"  # The config key, and the part of the constants.

# The `distill.*` keys that only one method reads.
_KEYS_OF_METHOD = {
    "outputs": ("temperature", "soft_weight", "masked_lm_weight", "cosine_weight"),
    "relations": ("relation_heads", "teacher_layer"),
}
_RELATION_HEAD_SIZE = 16  # In the teacher. The paper has 48 heads for a width of 768, and 64 for 1,024.
_LARGE_TEACHER_LAYERS = 24

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Options:
    """The `distill.*` keys."""

    method: str
    copy_layers: bool
    temperature: float
    soft_weight: float
    masked_lm_weight: float
    cosine_weight: float
    relation_heads: int  # 0 chooses.
    teacher_layer: int | None  # From 1. 0 is the last. None until `default_teacher_layer` has chosen.


class Distillation(Objective):
    name = "distill"
    keys = (TEACHER, "distill", "z_loss")

    @classmethod
    def companion_names(cls, options: Mapping[str, Any]) -> dict[str, str]:
        return {TEACHER: options[TEACHER]}

    @property
    def distill(self) -> Options:
        return Options(**self.options["distill"])

    @property
    def teacher(self) -> Companion:
        return self.companions[TEACHER]

    @property
    def by_relations(self) -> bool:
        return self.distill.method == "relations"

    @property
    def teacher_network(self) -> ModelConfig:
        """Returns the config of as much of the teacher as the loss reads."""
        config = self.teacher.config
        if self.by_relations and self.distill.teacher_layer:
            return dataclasses.replace(config, num_hidden_layers=self.distill.teacher_layer)
        return config

    @property
    def relation_heads(self) -> int:
        """Returns the user's number of relation heads, or the paper's, or the next fewer that split both widths."""
        if self.distill.relation_heads:
            return self.distill.relation_heads
        teacher_width = self.teacher.config.hidden_size
        common_width = math.gcd(teacher_width, self.model.hidden_size)
        most = max(teacher_width // _RELATION_HEAD_SIZE, 1)
        return max(count for count in range(1, most + 1) if common_width % count == 0)

    def check(self) -> None:
        if TEACHER not in self.companions:
            raise UserError("objective=distill needs a model to learn from. Name it with --config.teacher=MODEL.")
        if self.distill.method not in _KEYS_OF_METHOD:
            raise UserError(f"distill.method={self.distill.method!r} is not one of {', '.join(_KEYS_OF_METHOD)}.")
        teacher = self.teacher
        if self.model.causal or teacher.config.causal:
            raise UserError(
                "objective=distill needs a student and a teacher that read both ways, and one of them has "
                "model.causal=True. Use objective=masked_lm for a left-to-right model."
            )
        longest = max(self.asked_rows.length, min(EVAL_LENGTH, self.model.max_position_embeddings))
        if longest > teacher.config.max_position_embeddings:
            raise UserError(
                f"teacher={teacher.name} reads up to {teacher.config.max_position_embeddings} tokens, and this run "
                f"would give it {longest}. Lower model.max_position_embeddings and the phases' lengths to match."
            )
        if self.by_relations:
            self._check_relations()
        else:
            self._check_outputs()

    def unused_keys(self) -> dict[str, str]:
        method = self.distill.method
        unused: dict[str, str] = {}
        for other, names in _KEYS_OF_METHOD.items():
            if other != method:
                unused |= {f"distill.{name}": f"it is for distill.method={other}, not {method}" for name in names}
        if self.by_relations:
            unused["masking.*"] = unused["phases.*.mask_rate"] = "distill.method=relations masks nothing"
            unused["z_loss"] = "distill.method=relations has no softmax over the vocabulary"
        if self.asked_rows.next_sentence:
            unused["next_sentence"] = "objective=distill has no task on pairs"
        return unused

    @property
    def rows(self) -> RowRecipe:
        masking = None if self.by_relations else self.asked_rows.masking
        return dataclasses.replace(self.asked_rows, masking=masking, next_sentence=False)

    @property
    def passes(self) -> Sequence[Pass]:
        if self.by_relations:
            student = Pass(self.model, scores_vocabulary=False, relation_heads=self.relation_heads)
        else:
            student = Pass(self.model, scores_every_token=True)
        teacher = dataclasses.replace(
            student, model=self.teacher_network, name=TEACHER, backward=False, scores_vocabulary=False
        )
        return [student, teacher]

    @property
    def borrows_embeddings(self) -> bool:
        return self.distill.copy_layers and self._copied_from_teacher() is not None

    def shapes(self) -> Params:
        return self._shapes_of(self.model)

    def loss(self, execution: Execution) -> Loss:
        if self.by_relations:
            return relations_loss(self.model, self.teacher_network, execution, self.relation_heads)
        return outputs_loss(self.model, self.teacher_network, execution, self.distill, self.z_loss)

    def initial_params(self, given: Params | None, seed: int) -> Params:
        if given is None and self.distill.copy_layers:
            given = self._copied_from_teacher()
            if given is None:
                log.info("The student's layers are not shaped as the teacher's, so it starts from random weights.")
            else:
                layers = ", ".join(map(str, layers_to_copy(self.model, self.teacher.config)))
                log.info("The student starts from the teacher's layers %s, counted from 0.", layers)
        return super().initial_params(given, seed)

    def constant_shapes(self) -> Params:
        return {TEACHER: self._shapes_of(self.teacher_network)}

    @functools.cached_property
    def constants(self) -> Params:
        params = self.teacher.params
        if self.by_relations:
            return {TEACHER: _with_layers({"encoder": params["encoder"]}, range(self.teacher_network.stored_layers))}
        if "masked_lm" not in params:
            raise UserError(
                f"teacher={self.teacher.name} has no masked-LM head, whose predictions distill.method=outputs "
                "imitates. Use --config.distill.method=relations, which needs only its encoder."
            )
        return {TEACHER: {part: params[part] for part in ("encoder", "transform", "masked_lm") if part in params}}

    def fingerprints(self) -> dict[str, str]:
        _ = self.constants  # The teacher's weights are loaded here anyway, so this is the first chance to refuse them.
        return super().fingerprints()

    def _shapes_of(self, config: ModelConfig) -> Params:
        shapes = parameters.pretraining_shapes(config, next_sentence=False)
        return {"encoder": shapes["encoder"]} if self.by_relations else shapes

    def _copied_from_teacher(self) -> Params | None:
        """The teacher's embeddings, head and evenly spread layers; or None if the student has other widths."""
        student, teacher = self.model, self.teacher.config
        layers = layers_to_copy(student, teacher)
        params = _with_layers(self.teacher.params, layers)
        if teacher.pre_norm:  # A layer's last norm prepares the input of the next one, so it goes with that one.
            before_next = [max(layer - 1, 0) for layer in (*layers[1:], teacher.stored_layers)]
            norms = _with_layers(self.teacher.params, before_next)["encoder"]["layers"]["output_norm"]
            params["encoder"]["layers"]["output_norm"] = norms
        offered = parameters.flatten(params)
        position = "encoder/embeddings/position"
        if position in offered:
            offered[position] = offered[position][: student.position_rows]

        wanted = parameters.flatten(self.shapes())
        shapes_agree = all(name in offered and offered[name].shape == leaf.shape for name, leaf in wanted.items())
        if not (shapes_agree and student.num_attention_heads == teacher.num_attention_heads):
            return None
        return parameters.unflatten({name: offered[name] for name in wanted})

    def _check_outputs(self) -> None:
        distill, teacher = self.distill, self.teacher
        if not distill.temperature:
            raise UserError("distill.temperature=0 must be above 0. DistilBERT's is 2.")
        if not (distill.soft_weight or distill.cosine_weight):
            raise UserError(
                "With distill.soft_weight=0 and distill.cosine_weight=0 the loss would not read the teacher. To start "
                "from its layers alone, give one of them a small weight."
            )
        if self.model.vocab_size != teacher.config.vocab_size:
            raise UserError(
                f"The student predicts {self.model.vocab_size} ids, and teacher={teacher.name} "
                f"{teacher.config.vocab_size}. Leave model.vocab_size unset, or use --config.distill.method=relations."
            )
        if distill.cosine_weight and self.model.hidden_size != teacher.config.hidden_size:
            raise UserError(
                f"The cosine loss compares hidden states, but the student's have width {self.model.hidden_size} and "
                f"those of teacher={teacher.name} {teacher.config.hidden_size}. Use "
                "--config.distill.method=relations, or leave that loss out with --config.distill.cosine_weight=0."
            )

    def _check_relations(self) -> None:
        teacher = self.teacher.config
        if (self.distill.teacher_layer or 0) > teacher.num_hidden_layers:
            raise UserError(
                f"distill.teacher_layer={self.distill.teacher_layer}, but teacher={self.teacher.name} has "
                f"{teacher.num_hidden_layers} layer(s). They are counted from 1, and 0 is the last."
            )
        if math.gcd(teacher.hidden_size, self.model.hidden_size) % self.relation_heads:
            raise UserError(
                f"distill.relation_heads={self.relation_heads} must divide both the student's width, "
                f"{self.model.hidden_size}, and the teacher's, {teacher.hidden_size}. 0 chooses a number that does."
            )


def default_teacher_layer(teacher: Companion, method: str) -> int:
    """Returns the last layer, as 0, or for the relations of a large teacher an upper-middle one, as MiniLMv2 has it."""
    layers = teacher.config.num_hidden_layers
    if method != "relations" or layers < _LARGE_TEACHER_LAYERS:
        return 0
    of_24 = 19 if teacher.family in ("roberta", "xlm-roberta") else 21
    layer = round(layers * of_24 / 24)
    log.info("The teacher is large, so the student imitates an upper-middle layer: distill.teacher_layer=%d.", layer)
    return layer


def layers_to_copy(student: ModelConfig, teacher: ModelConfig) -> list[int]:
    """Returns a layer of the teacher for each of the student's: in order, and as evenly spread as their kinds allow.

    A local layer has learned another window and rotary base than a global one, so each goes into a slot of its kind.
    """
    count = teacher.stored_layers
    # For each layer of the teacher, the best choice for the slots so far that ends with it, after its cost.
    best: list[tuple[float, list[int]]] = [(0.0, [])] * count
    for slot, even in enumerate(spread(student.stored_layers, count)):
        before, best = best, []
        for layer in range(count):
            cost, chosen = min((cost + (chosen[-1:] == [layer]) / 2, chosen) for cost, chosen in before[: layer + 1])
            is_other_kind = bool(student.window(slot)) != bool(teacher.window(layer))
            best.append((cost + (layer - even) ** 2 + is_other_kind * count**2, [*chosen, layer]))
    _, chosen = min(best)
    return chosen


def spread(count: int, among: int) -> list[int]:
    """`count` of `among` layers, evenly from the first to the last. For 6 of 12, they are DistilBERT's."""
    return np.linspace(0, among - 1, count).round().astype(int).tolist()


def _with_layers(params: Params, layers: Sequence[int]) -> Params:
    encoder = params["encoder"]
    chosen = jax.tree.map(lambda stack: stack[list(layers)], encoder["layers"])
    return params | {"encoder": encoder | {"layers": chosen}}


@functools.cache  # The same object each time, so that `jit` compiles it once.
def outputs_loss(
    student: ModelConfig, teacher: ModelConfig, execution: Execution, options: Options, z_loss: float
) -> Loss:
    weights = {"soft_loss": options.soft_weight, "masked_lm_loss": options.masked_lm_weight}
    if options.cosine_weight:
        weights["cosine_loss"] = options.cosine_weight

    def sums(params: Params, batch: Batch, keys: RowKeys) -> Sums:
        ours, of_encoder = readings.apply(Encoder(student, execution), params["encoder"], batch, keys.dropout)
        theirs: Any = Encoder(teacher, execution).apply({"params": params[TEACHER]["encoder"]}, batch)

        # Scoring the masked positions a second time costs less than picking them out of all the logits.
        masked_logits = heads.vocabulary_logits(student, execution, params, gather(ours, batch["masked_positions"]))
        found = vocabulary_cross_entropy(masked_logits, batch["masked_ids"], batch["masked_weights"], "masked_lm_")

        our_logits = heads.vocabulary_logits(student, execution, params, ours)
        their_logits = heads.vocabulary_logits(teacher, execution, params[TEACHER], theirs)
        softened = _divergence(their_logits / options.temperature, our_logits / options.temperature)
        # The temperature shrinks the gradient by its square, which the factor gives back.
        found["soft_loss"] = _over_tokens(softened * options.temperature**2, batch)
        if options.cosine_weight:
            found["cosine_loss"] = _over_tokens(1 - _cosine(ours, theirs), batch)
        return found | {"encoder": of_encoder}

    return Loss(sums, weights, z_loss=z_loss)


@functools.cache
def relations_loss(student: ModelConfig, teacher: ModelConfig, execution: Execution, relation_heads: int) -> Loss:
    def projections(config: ModelConfig, params: Params, batch: Batch, keys: jax.Array | None) -> Any:
        encoder = Encoder(config, execution)
        return readings.apply(encoder, params["encoder"], batch, keys, method=Encoder.last_projections)

    @jax.checkpoint  # Relations are large, and quick to compute again.
    def divergence(theirs: jax.Array, ours: jax.Array, example_ids: jax.Array) -> jax.Array:
        their_scores = _relation_scores(theirs, example_ids, relation_heads)
        our_scores = _relation_scores(ours, example_ids, relation_heads)
        return _divergence(their_scores, our_scores).mean(axis=1)

    def sums(params: Params, batch: Batch, keys: RowKeys) -> Sums:
        ours, of_encoder = projections(student, params, batch, keys.dropout)
        theirs, _ = projections(teacher, params[TEACHER], batch, None)
        losses: Any = sum(divergence(*pair, batch["example_ids"]) for pair in zip(theirs, ours, strict=True))
        return {"relation_loss": _over_tokens(losses, batch), "encoder": of_encoder}

    return Loss(sums, {"relation_loss": 1.0})


def _relation_scores(projected: jax.Array, example_ids: jax.Array, relation_heads: int) -> jax.Array:
    """Float32 [rows, relation heads, length, length] from [rows, length, hidden], within each example."""
    rows, length, _ = projected.shape
    split = projected.reshape(rows, length, relation_heads, -1)
    scores = jnp.einsum("bqhd,bkhd->bhqk", split, split, preferred_element_type=jnp.float32)
    same_example = example_ids[:, None, :, None] == example_ids[:, None, None, :]
    return jnp.where(same_example, scores * split.shape[-1] ** -0.5, MASKED_SCORE)


def _divergence(teacher_logits: jax.Array, student_logits: jax.Array) -> jax.Array:
    """KL(teacher, student) of the softmaxes over the last axis."""
    theirs, ours = jax.nn.log_softmax(teacher_logits), jax.nn.log_softmax(student_logits)
    return (jnp.exp(theirs) * (theirs - ours)).sum(axis=-1)


def _cosine(first: jax.Array, second: jax.Array) -> jax.Array:
    first, second = first.astype(jnp.float32), second.astype(jnp.float32)
    squared_norms = jnp.square(first).sum(axis=-1) * jnp.square(second).sum(axis=-1)
    return (first * second).sum(axis=-1) * jax.lax.rsqrt(squared_norms + 1e-12)


def _over_tokens(losses: jax.Array, batch: Batch) -> Sum:
    """Sums `losses` [rows, length] over every token but padding."""
    is_real = batch["example_ids"] > 0
    return Sum(jnp.where(is_real, losses, 0).sum(), is_real.sum(dtype=jnp.float32))
