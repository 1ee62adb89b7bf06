"""What any pre-trained model can be asked: its tokens, masked words, the next sentence, and its layers' vectors."""

import itertools
import logging
from collections.abc import Iterable, Iterator

import numpy as np
import scipy

from bertjax.data.labelled.inputs import PAIR_SEPARATOR, Input, InputColumns
from bertjax.data.tables.output import ResultColumn
from bertjax.errors import UserError
from bertjax.tasks.predicting import InferenceTask, Prediction, Runnable, computed, laid_out
from bertjax.text.examples import Example

NEXT_SENTENCE_LABELS = ("is_next", "not_next")

log = logging.getLogger(__name__)


class Tokens(InferenceTask):
    name = "tokens"
    result_columns = {
        "tokens": ResultColumn(element=str),
        "input_ids": ResultColumn(element=int),
        "offsets": ResultColumn(element=[int]),
    }

    def stream(self, model: Runnable, inputs: Iterable[Input], max_length: int | None = None) -> Iterator[Prediction]:
        if max_length is not None:
            model.bundle.check_room(max_length)

        def compute(chunk: list[Example]) -> Iterator[Prediction]:
            for example in chunk:
                ids = example.input_ids
                yield {"tokens": model.bundle.tokenizer.tokens(ids), "input_ids": ids, "offsets": example.offsets}

        return computed(model, laid_out(model, inputs, max_length), compute)


class FillMask(InferenceTask):
    name = "fill-mask"
    parts = ("masked_lm",)
    options = ("max_length", "top_k")
    result_columns = {"masks": ResultColumn(element=[{"token": str, "probability": float}])}

    def stream(
        self, model: Runnable, inputs: Iterable[Input], max_length: int | None = None, top_k: int = 5
    ) -> Iterator[Prediction]:
        tokenizer = model.bundle.tokenizer
        mask = tokenizer.mask_token
        if model.bundle.config.causal:
            raise UserError(f"This model reads left to right and was never shown {mask}. Use --task embed or features.")
        if top_k < 1:
            raise UserError(f"top_k={top_k} must be at least 1.")
        limit = model.bundle.length_limit(max_length)
        inputs, originals = itertools.tee(inputs)
        warned = False

        def guesses(probabilities: np.ndarray, ids: np.ndarray) -> list[Prediction]:
            pairs = zip(tokenizer.tokens(ids), probabilities.tolist(), strict=True)
            return [{"token": token, "probability": probability} for token, probability in pairs]

        def compute(chunk: list[Example]) -> Iterator[Prediction]:
            nonlocal warned
            is_mask = [np.equal(example.input_ids, tokenizer.mask_id) for example in chunk]
            scores = model.network.masked_lm(chunk, [np.flatnonzero(at) for at in is_mask], top_k)
            best = map(guesses, scores.probabilities, scores.ids)
            for example, at, given in zip(chunk, is_mask, originals, strict=False):
                texts = given.texts()
                if not warned and not at.any() and not example.dropped and "".join(texts).strip():
                    log.warning("%s has no %s. The list of masks is empty for every such input.", given.where, mask)
                    warned = True
                masks: list[list[Prediction]] = []
                for text, place in zip(texts, example.texts, strict=True):
                    kept = int(np.count_nonzero(at[place]))
                    masks += itertools.islice(best, kept)
                    masks += [[] for _ in range(text.count(mask) - kept)]  # Those that truncation cut off.
                yield {"masks": masks}

        return computed(model, laid_out(model, inputs, limit, tokenizer.encode_with_masks), compute)


class NextSentence(InferenceTask):
    name = "next-sentence"
    parts = ("next_sentence", "pooler")
    input_columns = InputColumns(splits_lines=True)
    result_columns = {"label": ResultColumn("predicted_label")}

    def parse(self, given: Input) -> Input:
        if len(given.texts()) < 2:
            raise UserError(
                f"{given.where} has one text, and this task needs two: 'text' and 'text_pair' in JSON, "
                f"or FIRST{PAIR_SEPARATOR}SECOND in plain text."
            )
        return given

    def stream(self, model: Runnable, inputs: Iterable[Input], max_length: int | None = None) -> Iterator[Prediction]:
        def compute(chunk: list[Example]) -> Iterator[Prediction]:
            for probabilities in scipy.special.softmax(model.network.next_sentence(chunk), axis=-1):
                by_label = dict(zip(NEXT_SENTENCE_LABELS, probabilities.tolist(), strict=True))
                yield {"label": NEXT_SENTENCE_LABELS[probabilities.argmax()], "probabilities": by_label}

        limit = model.bundle.length_limit(max_length)
        return computed(model, laid_out(model, map(self.parse, inputs), limit), compute)


class Features(InferenceTask):
    """The layers' vectors, in the layout of the original's extract_features.py, with its spelling of `linex_index`."""

    name = "features"
    parts = ("encoder",)
    options = ("max_length", "layers")
    input_columns = InputColumns(splits_lines=True)

    def stream(
        self,
        model: Runnable,
        inputs: Iterable[Input],
        max_length: int | None = None,
        layers: Iterable[int] | None = None,
    ) -> Iterator[Prediction]:
        count = model.bundle.config.num_hidden_layers
        indices = (-1, -2, -3, -4)[:count] if layers is None else tuple(layers)
        if not indices or not all(-count <= index < count for index in indices):
            raise UserError(
                f"layers={list(indices)} must be from {-count} to {count - 1}: the model has {count} layers."
            )
        line_indices = itertools.count()

        def by_layer(vectors: np.ndarray) -> list[Prediction]:
            rounded = vectors.astype(np.float64).round(6).tolist()
            return [{"index": index, "values": values} for index, values in zip(indices, rounded, strict=True)]

        def compute(chunk: list[Example]) -> Iterator[Prediction]:
            for example, hidden in zip(chunk, model.network.layers(chunk, indices), strict=True):
                pieces = zip(model.bundle.tokenizer.tokens(example.input_ids), hidden, strict=True)
                listed = [{"token": token, "layers": by_layer(vectors)} for token, vectors in pieces]
                yield {"linex_index": next(line_indices), "features": listed}

        return computed(model, laid_out(model, inputs, model.bundle.length_limit(max_length)), compute, len(indices))
