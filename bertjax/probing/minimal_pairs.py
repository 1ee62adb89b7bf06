"""Minimal pairs: does the model prefer a good sentence to one that differs by a mistake?

A sentence's score is its pseudo-log-likelihood (Salazar et al., 2020): each piece is masked in turn, and their
log-probabilities are added up. A left-to-right model gives a true log-likelihood.
"""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data import tables
from bertjax.data.tables.row import Row
from bertjax.data.tables.source import FORMATS, ReadOptions, TableSource, is_saved_dataset
from bertjax.errors import UserError, some
from bertjax.interop.bundle import Bundle
from bertjax.probing.probe import Blanked, Probe, ProbeCost, guesses, sampled, shifted
from bertjax.system import files
from bertjax.tasks.outcomes import Means
from bertjax.tasks.predicting import Runnable
from bertjax.text.examples import Example, lay_out

MAX_TOKENS = 512  # Of a sentence. Its score costs the square of its length.
_FEWEST_PAIRS = 200
_MANY_TIES = 0.05
_ADVICE = "Minimal pairs need the columns sentence_good and sentence_bad. `evaluate` also takes --good and --bad."

log = logging.getLogger(__name__)


class PairColumns(NamedTuple):
    """The usual names are BLiMP's, and then MultiBLiMP's."""

    good: str = "sentence_good,sen"
    bad: str = "sentence_bad,wrong_sen"
    group: str = "UID,group,phenomenon"


class MinimalPair(NamedTuple):
    good: str
    bad: str
    group: str  # Empty if it has none.
    where: str


@dataclasses.dataclass(frozen=True)
class MinimalPairs(Probe):
    pairs: Sequence[MinimalPair]
    metric = "accuracy"

    def describe(self) -> str:
        return f"{len(self.pairs):,} minimal pairs"

    def cost(self, model: Bundle) -> ProbeCost:
        sizes = [len(ids) for pair in self._encoded(model) for ids in pair]
        overhead = model.tokenizer.template.overhead(is_pair=False)
        return ProbeCost(tokens=sum(size * (size + overhead) for size in sizes), predictions=sum(sizes))

    def sample(self, share: float) -> "MinimalPairs":
        return MinimalPairs(sampled(self.pairs, share, _FEWEST_PAIRS))

    def score(self, model: Runnable, max_length: int | None = None) -> Means:
        """A pair whose sentences have the same pieces is a guess, and counts as half right."""
        encoded = self._encoded(model.bundle, max_length)
        distinct = list(dict.fromkeys(ids for pair in encoded for ids in pair))
        scores = dict(zip(distinct, log_likelihoods(model, distinct).tolist(), strict=True))
        if (ties := sum(good == bad for good, bad in encoded)) > _MANY_TIES * len(encoded):
            log.warning(
                "In %d of %d pairs the tokenizer makes both sentences the same, so they count as half right. It may "
                "lack their script, or remove the case or the accents that they differ in.",
                *(ties, len(encoded)),
            )
        return Means({"accuracy": [(1 + np.sign(scores[good] - scores[bad])) / 2 for good, bad in encoded]})

    def _encoded(self, model: Bundle, max_length: int | None = None) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
        """Returns the ids of each pair's sentences. Refuses a long one, since cutting it could cut the mistake off."""
        tokenizer = model.tokenizer
        room = tokenizer.template.room(model.length_limit(max_length, MAX_TOKENS), is_pair=False)
        encoded = []
        for pair in self.pairs:
            good, bad = tuple(tokenizer.encode(pair.good).ids), tuple(tokenizer.encode(pair.bad).ids)
            if (longest := max(len(good), len(bad))) > room:
                raise UserError(
                    f"{pair.where}, has a sentence of {longest:,} pieces, and {room} fit. Shorten or remove that pair."
                )
            encoded.append((good, bad))
        return encoded


def log_likelihoods(model: Runnable, sentences: Sequence[Sequence[int]]) -> np.ndarray:
    """Returns the pseudo-log-likelihood of each sentence's pieces, in nats. Special tokens are not scored."""
    tokenizer = model.bundle.tokenizer
    examples = [lay_out(tokenizer.template, ids) for ids in sentences]
    if model.bundle.config.causal:
        texts = list(map(shifted, examples))
        losses, sizes = guesses(model, texts, len(texts)).losses, [len(text.targets) for text in texts]
    else:
        sizes = [len(ids) for ids in sentences]
        in_turn = (text for example in examples for text in _each_piece_masked(example, tokenizer.mask_id))
        losses = guesses(model, in_turn, sum(sizes)).losses
    return -np.bincount(np.repeat(np.arange(len(sizes)), sizes), losses, minlength=len(sizes))


def is_in(data: ReadOptions) -> bool:
    """Whether `data.path` is a table, or a folder of them, with either column of a minimal pair."""
    usual = PairColumns()
    either = f"{usual.good},{usual.bad}"
    return any(tables.has_column(source, data, either) for source in _tables(data.path)[:1])


def read(data: ReadOptions, columns: PairColumns = PairColumns()) -> MinimalPairs:  # noqa: B008
    """Reads a table, or a folder with a table for each group, as BLiMP is published."""
    found = _tables(data.path) or [TableSource(data.path)]
    pairs = []
    for source in found:
        of_the_file = files.path(source.location).name.partition(".")[0] if len(found) > 1 else ""
        for row in tables.read(source, data, (columns.good, columns.bad), _ADVICE):
            is_grouped = row.has(columns.group) or columns.group != PairColumns().group
            group = _cell(row, columns.group) if is_grouped else of_the_file
            pair = MinimalPair(_cell(row, columns.good), _cell(row, columns.bad), group, row.where)
            if not (pair.good and pair.bad):
                raise UserError(f"{row.where}, has an empty sentence. A minimal pair needs both.")
            pairs.append(pair)
    if not pairs:
        raise UserError(f"{data.path} has no minimal pairs.")
    return MinimalPairs(pairs)


def _each_piece_masked(example: Example, mask_id: int) -> Iterator[Blanked]:
    for position in range(example.first.start, example.first.stop):
        shown = list(example.input_ids)
        shown[position] = mask_id
        target = np.array([example.input_ids[position]])
        yield Blanked(Example(shown, example.first), np.array([position]), target)


def _tables(name: str) -> list[TableSource]:
    """Returns the table that a name leads to, or those in its folder."""
    path = files.path(name)
    if name.startswith("tfds:") or not path.exists():
        return []
    if is_saved_dataset(path):
        return [TableSource(name)]
    candidates = sorted(path.iterdir(), key=str) if path.is_dir() else [path]
    visible = [str(file) for file in candidates if not file.name.startswith((".", "~$"))]
    return [TableSource(file) for file in visible if files.suffix(file) in FORMATS]


def _cell(row: Row, columns: str) -> str:
    if not row.has(columns):
        wanted, _, _ = columns.partition(",")
        raise UserError(f"{row.where}, has no {wanted!r}; it has {some(row.header.written)}. {_ADVICE}")
    return row.text(columns, "data.text").strip()
