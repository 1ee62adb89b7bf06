"""A loaded model, and the tasks it can be asked for. JAX is imported only by a task that needs weights."""

import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from bertjax.errors import UserError
from bertjax.inference import batching, records, task_inference
from bertjax.inference.batching import Example
from bertjax.inference.records import Record
from bertjax.interop import loader, publish
from bertjax.interop.bundle import Bundle, Embedding
from bertjax.system import files
from bertjax.text.tokenizer import Encoding, Tokenizer
from bertjax.text.wordpiece.tokenizer import MASK

if TYPE_CHECKING:
    from bertjax.inference.network import Network

Result = dict[str, Any]

POOLINGS = ("cls", "mean")
NEXT_SENTENCE_LABELS = ("is_next", "not_next")

log = logging.getLogger(__name__)


def load(model: files.PathLike, *, lowercase: bool | None = None, strip_accents: bool | None = None) -> "Model":
    """Loads a Hugging Face name or folder, a TF1 checkpoint or a workdir.

    `lowercase` and `strip_accents` are for a model that does not store them; otherwise they are inferred.
    """
    return Model(loader.load(model, lowercase=lowercase, strip_accents=strip_accents))


class Model:
    """A model with its tokenizer. An input is a string, a pair of strings, or a dict like a line of JSON input."""

    def __init__(self, bundle: Bundle, window_tokens: int = 1 << 15):
        self.bundle = bundle
        self.config, self.tokenizer, self.params = bundle.config, bundle.tokenizer, bundle.params
        self.window_tokens = window_tokens  # How far `stream` reads ahead, to fill its batches.

    @functools.cached_property
    def network(self) -> "Network":
        from bertjax.inference.network import Network

        return Network(self.bundle)

    @property
    def default_task(self) -> str:
        """The task of the model's head."""
        if self.bundle.task:
            return HEAD_TASKS[self.bundle.task.kind]
        can_fill = "masked_lm" in self.params and not self.config.causal and not self.bundle.embedding
        return "fill-mask" if can_fill else "embed"

    def predict(self, inputs: Iterable[Any], task: str | None = None, **options: Any) -> list[Result]:
        """One result for each input, with the keys and options of the `predict` command."""
        return list(self.stream(inputs, task, **options))

    def stream(self, inputs: Iterable[Any], task: str | None = None, **options: Any) -> Iterator[Result]:
        """`predict` in bounded memory, for any number of inputs."""
        name = task or self.default_task
        if name not in TASKS:
            raise UserError(f"{name!r} is not a task. Choose from {', '.join(TASKS)}.")
        spec = TASKS[name]
        if missing := [head for head in spec.heads if head not in self.params]:
            raise UserError(
                f"Task {name} needs the model's {missing[0]} weights, and it has none; random ones would give "
                f"nonsense. Train that head first, or use --task {self.default_task}."
            )
        options = {option: value for option, value in options.items() if value is not None}
        if unknown := sorted(options.keys() - spec.options):
            raise UserError(f"Task {name} has no option {unknown[0]}. It has {', '.join(spec.options)}.")
        return spec.function(self, records.from_values(inputs), **options)

    def embed(self, inputs: Iterable[Any], **options: Any) -> np.ndarray:
        """[inputs, hidden], in float32."""
        vectors = [result["embedding"] for result in self.stream(inputs, "embed", **options)]
        return np.array(vectors, np.float32).reshape(-1, self.config.hidden_size)

    def classify(self, inputs: Iterable[Any], **options: Any) -> list[Result]:
        return self.predict(inputs, "classify", **options)

    def answer(self, inputs: Iterable[Any], **options: Any) -> list[Result]:
        """An input is a (question, context) pair, or a dict with those keys."""
        return self.predict(inputs, "answer", **options)

    def choose(self, inputs: Iterable[Any], **options: Any) -> list[Result]:
        """An input is a dict with a `text` and a list of `choices`."""
        return self.predict(inputs, "choose", **options)

    def tag(self, inputs: Iterable[Any], **options: Any) -> list[Result]:
        return self.predict(inputs, "tag", **options)

    def save(self, folder: files.PathLike, to: str = "huggingface") -> None:
        """Writes a new folder, as `convert` does."""
        publish.write(self.bundle, folder, to)

    def length_limit(self, max_length: int | None, default: int | None = None) -> int:
        """Checks a length that was asked for, or else returns `default` as far as the model's positions reach."""
        if max_length is None:
            return min(default or self.config.max_position_embeddings, self.config.max_position_embeddings)
        self.config.check_length(_check_room(max_length), "max_length")
        return max_length

    def examples(
        self, inputs: Iterable[Record], max_length: int | None, encode: Callable[[str], Encoding] | None = None
    ) -> Iterator[Example]:
        """Each input's text or pair as one example. Truncation is reported."""
        encode = encode or self.tokenizer.encode
        laid_out = (
            (record.where, batching.lay_out(self.tokenizer, [encode(text) for text in record.texts()], max_length))
            for record in inputs
        )
        return batching.report_truncation(laid_out, max_length)

    def results(
        self, examples: Iterable[Example], compute: Callable[[list[Example]], Iterable[Result]], cost: int = 1
    ) -> Iterator[Result]:
        """Runs `compute` on a window of examples at a time. Windows are `cost` times shorter than usual."""
        for window in batching.windows(examples, lambda example: cost * len(example.input_ids), self.window_tokens):
            for example, result in zip(window, compute(window), strict=True):
                yield result | {"truncated": example.dropped} if example.dropped else result


def tokens(model: Model, inputs: Iterable[Record], max_length: int | None = None) -> Iterator[Result]:
    def compute(window: list[Example]) -> Iterator[Result]:
        for ids, _, offsets, _ in window:
            yield {"tokens": model.tokenizer.tokens(ids), "input_ids": ids, "offsets": offsets}

    return model.results(model.examples(inputs, max_length if max_length is None else _check_room(max_length)), compute)


def fill_mask(
    model: Model, inputs: Iterable[Record], max_length: int | None = None, top_k: int = 5
) -> Iterator[Result]:
    if model.config.causal:
        raise UserError("This model reads left to right and was never shown [MASK]. Use --task embed or features.")
    if top_k < 1:
        raise UserError(f"top_k={top_k} must be at least 1.")
    tokenizer = model.tokenizer
    inputs, originals = itertools.tee(inputs)
    warned = False

    def compute(window: list[Example]) -> Iterator[Result]:
        nonlocal warned
        masked = [np.equal(example.input_ids, tokenizer.mask_id) for example in window]
        hidden = [vectors[at] for vectors, at in zip(model.network.last_layer(window), masked, strict=True)]
        best = iter(model.network.best_pieces(np.concatenate(hidden), top_k))
        for example, at, record in zip(window, masked, originals, strict=False):
            texts = record.texts()
            if not warned and not at.any() and not example.dropped and "".join(texts).strip():
                log.warning("%s has no %s. The list of masks is empty for every such input.", record.where, MASK)
                warned = True
            masks = []
            for token_type, text in enumerate(texts):
                seen = int(np.sum(at & np.equal(example.token_type_ids, token_type)))
                for probabilities, ids in itertools.islice(best, seen):
                    guesses = zip(tokenizer.tokens(ids), probabilities.tolist(), strict=True)
                    masks.append([{"token": token, "probability": probability} for token, probability in guesses])
                masks += [[] for _ in range(text.count(MASK) - seen)]  # Those that truncation cut off.
            yield {"masks": masks}

    encode = functools.partial(_encode_with_masks, tokenizer)
    return model.results(model.examples(inputs, model.length_limit(max_length), encode), compute)


def next_sentence(model: Model, inputs: Iterable[Record], max_length: int | None = None) -> Iterator[Result]:
    def compute(window: list[Example]) -> Iterator[Result]:
        for probabilities in model.network.next_sentence(window):
            by_label = dict(zip(NEXT_SENTENCE_LABELS, probabilities.tolist(), strict=True))
            yield {"label": NEXT_SENTENCE_LABELS[probabilities.argmax()], "probabilities": by_label}

    return model.results(model.examples(map(_require_pair, inputs), model.length_limit(max_length)), compute)


def embed(
    model: Model,
    inputs: Iterable[Record],
    max_length: int | None = None,
    pooling: str | None = None,
    normalize: bool | None = None,
) -> Iterator[Result]:
    own = model.bundle.embedding or Embedding()
    if own.problem and pooling is None:
        raise UserError(
            f"This sentence-transformers model has {own.problem}, which bertjax cannot follow. Run it with "
            "sentence-transformers, or choose --pooling to embed with its encoder alone."
        )
    pooling, normalize = pooling or own.pooling, own.normalize if normalize is None else normalize
    if pooling not in POOLINGS:
        raise UserError(f"pooling={pooling!r} is not one of {', '.join(POOLINGS)}.")
    if pooling == "cls" and model.config.causal:
        raise UserError("In a left-to-right model [CLS] sees none of the text. Use --pooling mean.")

    def compute(window: list[Example]) -> Iterator[Result]:
        for hidden in model.network.last_layer(window):
            vector = hidden[0].copy() if pooling == "cls" else hidden.mean(axis=0)
            yield {"embedding": vector / max(np.linalg.norm(vector), 1e-12) if normalize else vector}

    def encode(text: str) -> Encoding:
        return model.tokenizer.encode(text.lower() if own.lowercase else text)

    return model.results(model.examples(inputs, model.length_limit(max_length, own.max_length), encode), compute)


def features(
    model: Model, inputs: Iterable[Record], max_length: int | None = None, layers: Iterable[int] | None = None
) -> Iterator[Result]:
    """The layout of the original's extract_features.py, with its spelling of `linex_index`."""
    count = model.config.num_hidden_layers
    indices = (-1, -2, -3, -4)[:count] if layers is None else tuple(layers)
    if not indices or not all(-count <= index < count for index in indices):
        raise UserError(f"layers={list(indices)} must be from {-count} to {count - 1}: the model has {count} layers.")
    line_indices = itertools.count()

    def by_layer(vectors: np.ndarray) -> list[Result]:
        rounded = vectors.astype(np.float64).round(6).tolist()
        return [{"index": index, "values": values} for index, values in zip(indices, rounded, strict=True)]

    def compute(window: list[Example]) -> Iterator[Result]:
        for example, hidden in zip(window, model.network.layers(window, indices), strict=True):
            pieces = zip(model.tokenizer.tokens(example.input_ids), hidden, strict=True)
            listed = [{"token": token, "layers": by_layer(vectors)} for token, vectors in pieces]
            yield {"linex_index": next(line_indices), "features": listed}

    return model.results(model.examples(inputs, model.length_limit(max_length)), compute, cost=len(indices))


def _check_room(max_length: int) -> int:
    if max_length < 3:
        raise UserError(f"max_length={max_length} must be at least 3, to leave room for [CLS] and [SEP].")
    return max_length


def _require_pair(record: Record) -> Record:
    if len(record.texts()) < 2:
        raise UserError(
            f"{record.where} has one text, and this task needs two: 'text' and 'text_pair' in JSON, "
            f"or FIRST{records.PAIR_SEPARATOR}SECOND in plain text."
        )
    return record


def _encode_with_masks(tokenizer: Tokenizer, text: str) -> Encoding:
    encoding, start = Encoding([], []), 0
    for index, part in enumerate(text.split(MASK)):
        if index:
            encoding.ids.append(tokenizer.mask_id)
            encoding.offsets.append((start - len(MASK), start))
        ids, offsets = tokenizer.encode(part)
        encoding.ids.extend(ids)
        encoding.offsets.extend((start + first, start + last) for first, last in offsets)
        start += len(part) + len(MASK)
    return encoding


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    function: Callable[..., Iterator[Result]]  # (model, records, **options). It checks the options before it returns.
    heads: tuple[str, ...]  # The parameters it needs.
    options: tuple[str, ...] = ("max_length",)
    pairs: bool = False  # Whether a line of plain text may hold a pair.
    check: Callable[[Record], object] = Record.texts  # Refuses a bad input, so that a file can be checked first.


_HEAD_OPTIONS = ("max_length", "ensemble")
TASKS = {
    "tokens": TaskSpec(tokens, ()),
    "fill-mask": TaskSpec(fill_mask, ("masked_lm",), ("max_length", "top_k")),
    "next-sentence": TaskSpec(next_sentence, ("next_sentence", "pooler"), pairs=True, check=_require_pair),
    "embed": TaskSpec(embed, ("encoder",), ("max_length", "pooling", "normalize")),
    "features": TaskSpec(features, ("encoder",), ("max_length", "layers"), pairs=True),
    "classify": TaskSpec(task_inference.classify, ("classifier",), _HEAD_OPTIONS, pairs=True),
    "answer": TaskSpec(
        task_inference.answer,
        ("span",),
        (*_HEAD_OPTIONS, "top_k", "null_threshold"),
        pairs=True,
        check=task_inference.as_question,
    ),
    "choose": TaskSpec(task_inference.choose, ("classifier",), _HEAD_OPTIONS, check=task_inference.as_choice),
    "tag": TaskSpec(task_inference.tag, ("classifier",), _HEAD_OPTIONS, check=task_inference.as_words),
}
HEAD_TASKS = {"classification": "classify", "span": "answer", "choice": "choose", "tagging": "tag"}
