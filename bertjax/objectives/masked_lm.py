"""BERT's objective: predict the masked words, and whether the second text really follows the first.

Besides the encoder's inputs, a batch has `masked_positions`, `masked_ids` and `masked_weights` [rows, predictions].
With next-sentence prediction it also has `cls_positions`, `next_sentence_labels` and `next_sentence_weights`
[rows, examples]. With `data.examples=order` the same head learns ALBERT's question: whether the two texts are in order.
"""

import dataclasses
import functools
from typing import ClassVar

from bertjax.data.sampling.recipe import RowRecipe
from bertjax.errors import UserError
from bertjax.model import parameters, readings
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.heads import PreTraining
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.objectives.base import Objective
from bertjax.training.loss import Loss, RowKeys, Sums, cross_entropy, vocabulary_cross_entropy


class MaskedLM(Objective):
    name = "masked_lm"
    keys: ClassVar[tuple[str, ...]] = ("z_loss",)

    def check(self) -> None:
        rows = self.asked_rows
        if rows.next_sentence and (rows.examples not in ("pairs", "order") or self.model.causal):
            raise UserError(
                "next_sentence=True needs data.examples=pairs or order, and a model that is not causal. "
                "Set it to False."
            )

    @property
    def rows(self) -> RowRecipe:
        """A left-to-right model has nothing masked, and predicts every next piece."""
        return dataclasses.replace(self.asked_rows, masking=None) if self.model.causal else self.asked_rows

    @property
    def judged_by(self) -> str:
        """Returns the masked-LM loss's name. In the whole loss, a gain on pairs could hide a loss on words."""
        return "masked_lm_loss"

    def shapes(self) -> Params:
        return parameters.pretraining_shapes(self.model, self.rows.next_sentence)

    def loss(self, execution: Execution) -> Loss:
        return make_loss(self.model, execution, self.rows.next_sentence, self.z_loss)


@functools.cache  # The same object each time, so that `jit` compiles it once.
def make_loss(config: ModelConfig, execution: Execution, next_sentence: bool = True, z_loss: float = 0.0) -> Loss:
    network = PreTraining(config, execution)

    def sums(params: Params, batch: Batch, keys: RowKeys) -> Sums:
        logits, of_encoder = readings.apply(network, params, batch, keys.dropout)
        found = vocabulary_cross_entropy(
            logits["masked_lm"], batch["masked_ids"], batch["masked_weights"], "masked_lm_"
        )
        if next_sentence:
            labels, weights = batch["next_sentence_labels"], batch["next_sentence_weights"]
            found |= cross_entropy(logits["next_sentence"], labels, weights, "next_sentence_")
        return found | {"encoder": of_encoder}

    weights = {"masked_lm_loss": 1.0}
    if next_sentence:
        weights["next_sentence_loss"] = 1.0
    return Loss(sums, weights, z_loss=z_loss)
