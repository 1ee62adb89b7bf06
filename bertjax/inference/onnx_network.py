"""An exported ONNX file in place of `Network`, so that `predict` and `evaluate` run the file that will be served."""

import dataclasses
import pathlib
from collections.abc import Iterator, Sequence

import numpy as np
import scipy

from bertjax import tasks
from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle, Embedding
from bertjax.interop.onnx import model_file
from bertjax.model.config import Head
from bertjax.tasks.predicting import PieceScores
from bertjax.tasks.search import ranking
from bertjax.text.examples import Example, padded_batch

_BATCH_TOKENS = 1024  # With the padding. A masked-LM head gives a whole vocabulary's logits for each.
_USE_THE_SOURCE = "Name the model that it was converted from."


class OnnxNetwork:
    """It has the methods of `Network` that prediction uses, and refuses what the file's outputs cannot give."""

    def __init__(self, bundle: Bundle, file: pathlib.Path):
        self._bundle = bundle
        self._session = model_file.open_session(file)
        self._pieces = len(bundle.tokenizer)  # The table may have more rows.

    @property
    def parts(self) -> set[str]:
        """The parts of a model's parameters that the file was made of."""
        ranks = self._session.ranks
        if self._bundle.task:
            return {"encoder", *tasks.of_model(self._bundle).parts}
        parts = {"encoder"}
        if ranks.get("logits") == 3:
            parts.add("masked_lm")
        if "seq_relationship_logits" in ranks:
            parts |= {"pooler", "next_sentence"}
        return parts

    def task_logits(self, head: Head, examples: Sequence[Example]) -> list[np.ndarray]:
        found = dict(self._run(head.outputs, examples))
        joined = [np.stack(found[index], -1) if head.outputs[1:] else found[index][0] for index in range(len(examples))]
        return joined if head.pools else [values[: one.length] for values, one in zip(joined, examples, strict=True)]

    def last_layer(self, examples: Sequence[Example]) -> list[np.ndarray]:
        return self._outputs("last_hidden_state", examples)

    def layers(self, examples: Sequence[Example], indices: tuple[int, ...]) -> list[np.ndarray]:
        if indices not in ((-1,), (self._bundle.config.num_hidden_layers - 1,)):
            raise UserError("An ONNX file gives only its last layer. Ask for that with --layers=-1.")
        return [hidden[:, None] for hidden in self.last_layer(examples)]

    def text_vectors(self, examples: Sequence[Example], embedding: Embedding, skipped: int = 0) -> list[np.ndarray]:
        if not skipped and self._has_vectors_of(embedding):
            vectors = np.stack(self._outputs("sentence_embedding", examples))
        elif embedding.pooling in ("cls", "mean") and not embedding.dense:
            last_layer = self.last_layer(examples)
            pooled = [hidden[min(skipped, len(hidden) - 1) :] for hidden in last_layer]
            vectors = np.stack([tokens[0] if embedding.pooling == "cls" else tokens.mean(0) for tokens in pooled])
            vectors = ranking.unit_length(vectors) if embedding.normalize else vectors
        else:
            raise UserError(f"This ONNX file has other steps inside than these options ask for. {_USE_THE_SOURCE}")
        return list(vectors[:, : embedding.truncate_dim])

    def next_sentence(self, examples: Sequence[Example]) -> list[np.ndarray]:
        return self._outputs("seq_relationship_logits", examples)

    def masked_lm(
        self, examples: Sequence[Example], places: Sequence[np.ndarray], count: int, targets: np.ndarray | None = None
    ) -> PieceScores:
        ends = np.cumsum([len(at) for at in places])
        by_example = np.split(np.zeros(ends[-1], int) if targets is None else targets, ends[:-1])
        found = {}
        for index, (logits,) in self._run(("logits",), examples):
            logs = scipy.special.log_softmax(logits[places[index], : self._pieces], axis=-1)
            ids = np.argsort(-logs, axis=-1, kind="stable")[:, :count].copy()
            losses = -logs[np.arange(len(logs)), by_example[index]]
            found[index] = np.exp(np.take_along_axis(logs, ids, -1)), ids, losses
        return PieceScores(*map(np.concatenate, zip(*(found[index] for index in sorted(found)), strict=True)))

    def _has_vectors_of(self, wanted: Embedding) -> bool:
        """Whether the file's `sentence_embedding` is what these settings give, but for a shorter width."""
        own = self._bundle.embedding
        if own is None or "sentence_embedding" not in self._session.ranks:
            return False
        hidden_size = self._bundle.config.hidden_size
        is_same = dataclasses.replace(wanted, normalize=own.normalize, truncate_dim=own.truncate_dim) == own
        return is_same and wanted.normalize == own.normalize and wanted.width(hidden_size) <= own.width(hidden_size)

    def _outputs(self, name: str, examples: Sequence[Example]) -> list[np.ndarray]:
        """One output for each example, in order and without its padding."""
        found = dict(self._run((name,), examples))
        is_by_token = self._session.ranks[name] == 3
        return [found[index][0][: example.length if is_by_token else None] for index, example in enumerate(examples)]

    def _run(self, names: Sequence[str], examples: Sequence[Example]) -> Iterator[tuple[int, list[np.ndarray]]]:
        """Yields each example's index and padded outputs. Examples of like length share a batch."""
        if missing := [name for name in names if name not in self._session.ranks]:
            raise UserError(f"This ONNX file has no output {missing[0]}, which this task needs. {_USE_THE_SOURCE}")
        waiting = sorted(range(len(examples)), key=lambda index: -examples[index].length)
        while waiting:
            size = max(_BATCH_TOKENS // examples[waiting[0]].length, 1)
            batch, waiting = waiting[:size], waiting[size:]
            inputs = padded_batch([examples[index] for index in batch], self._bundle.tokenizer.pad_id)
            outputs = self._session(inputs, names)
            for row, index in enumerate(batch):
                yield index, [outputs[name][row] for name in names]
