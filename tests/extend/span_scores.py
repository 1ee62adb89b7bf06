"""Names found by scoring every short span: the product of its first token's vector and its last token's."""

import dataclasses
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import optax

from bertjax.extend import NO_TAG, Head, Item, ResultColumn, Sum, Tags, Task, TaskSettings, read_table, register
from bertjax.task_config import defaults

LONGEST = 3


class Marked(NamedTuple):
    text: str
    label: list | None = None  # [start, end] in characters, for each name.
    where: str = ""


@dataclasses.dataclass(frozen=True)
class SpanScoreSettings(TaskSettings):
    cutoff: float = 0.0


class Ends(nn.Module):
    @nn.compact
    def __call__(self, hidden):
        return nn.Dense(2 * 4, bias_init=nn.initializers.constant(0.25))(hidden).reshape(*hidden.shape[:-1], 4, 2)


def span_scores(ends, array=np):
    """[..., tokens, LONGEST]: of the span that begins at each token and has each length."""
    return array.stack([(ends[..., 0] * array.roll(ends[..., 1], -more, -2)).sum(-1) for more in range(LONGEST)], -1)


def spans(text, setup):
    """The example of a text, and the characters of each of its short spans by (first token, further tokens)."""
    example, offsets = setup.example(text), setup.tokenizer.encode(text).offsets
    count = example.first.stop - example.first.start
    return example, {
        (example.first.start + first, last - first): [offsets[first][0], offsets[last][1]]
        for first in range(count)
        for last in range(first, min(first + LONGEST, count))
    }


class SpanScores(Task):
    kind = "span_scores"
    settings_class = SpanScoreSettings
    result_columns = {"spans": ResultColumn("predicted_spans", [int])}

    def read(self, source, data):
        return [Marked(row.get(data.text), row.get("spans"), row.where) for row in read_table(source, data)]

    def items(self, cases, setup):
        items = []
        for case in cases:
            example, characters = spans(case.text, setup)
            tags = np.full((example.length, LONGEST), NO_TAG)
            for place, span in characters.items():
                tags[place] = span in case.label
            items.append(Item((example,), Tags(tags)))
        return items

    def head(self, labels):
        return Head(layer=Ends(), pools=False, name="ends", outputs=("starts", "ends"))

    def loss(self, logits, batch, setup):
        losses = optax.sigmoid_binary_cross_entropy(span_scores(logits, jnp), batch["labels"] == 1)
        return {"loss": Sum((losses * batch["weights"]).sum(), batch["weights"].sum())}

    def predict(self, cases, predictors):
        (predictor,) = predictors
        examples, characters = zip(*(spans(case.text, predictor.setup) for case in cases), strict=True)
        cutoff = predictor.setup.settings.cutoff
        return [
            {"spans": [span for place, span in own.items() if scores[place] > cutoff]}
            for own, scores in zip(characters, map(span_scores, predictor.logits(examples)), strict=True)
        ]

    def metrics(self, labels):
        return ("exact",)

    def score(self, cases, found, labels):
        return {"exact": float(np.mean([case.label == own["spans"] for case, own in zip(cases, found, strict=True)]))}


def get_config():
    return defaults(register(SpanScores))
