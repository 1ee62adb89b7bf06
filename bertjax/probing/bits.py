"""Bits a byte: how well a model guesses hidden words, in a unit that does not depend on its vocabulary.

The text alone decides which words are hidden, so all models are asked for the same ones. A word costs the sum of its
pieces' losses, each with the pieces before it shown and those after it masked (Kauf and Ivanova, 2023). Otherwise a
vocabulary that cuts words finer would look better, since the rest of a word gives a piece away. One piece of each word,
drawn at random, stands for all of them, so the text is read only once.
"""

import dataclasses
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.corpus import sources
from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle
from bertjax.probing.probe import LENGTH, Blanked, Probe, ProbeCost, guesses, sampled
from bertjax.tasks.outcomes import Ratios
from bertjax.tasks.predicting import Runnable
from bertjax.text import scripts
from bertjax.text.examples import lay_out
from bertjax.text.tokenizer import Tokenizer

METRIC = "bits_per_byte"
_RATE = 0.15
_WORDS_TOGETHER = 20  # Hidden words that share an example's context, and so are resampled as one.
_FEWEST_CHARACTERS = 20_000
MOSTLY_UNKNOWN = 0.8
# With the spaces before it. In a script without spaces, two characters stand for a word.
_UNSPACED = scripts.UNSPACED.pattern
_WORD = re.compile(rf"\s*+(?:{_UNSPACED}{{1,2}}|(?:(?!{_UNSPACED})\S){{1,32}})")


class HiddenWords(NamedTuple):
    """Those of one passage."""

    spans: np.ndarray  # [words, 2], in characters.
    sizes: np.ndarray  # In bytes of UTF-8.
    draws: np.ndarray  # From 0 to below 1: how far along each word its scored piece is.


@dataclasses.dataclass(frozen=True)
class BitsPerByte(Probe):
    passages: Sequence[str]
    metric = METRIC

    def describe(self) -> str:
        return f"a corpus, of which {sum(map(len, self.passages)):,} characters are scored in bits a byte"

    def cost(self, model: Bundle) -> ProbeCost:
        texts, _, _ = self._questions(model, None)
        return ProbeCost(sum(text.example.length for text in texts), sum(len(text.targets) for text in texts))

    def sample(self, share: float) -> "BitsPerByte":
        """Takes the start of each passage if there are few of them, as in a book, and otherwise some passages."""
        share = max(share, _FEWEST_CHARACTERS / sum(map(len, self.passages)))
        if share * len(self.passages) < _WORDS_TOGETHER:
            return BitsPerByte([passage[: int(share * len(passage)) + 1] for passage in self.passages])
        return BitsPerByte(sampled(self.passages, share, least=1))

    def score(self, model: Runnable, max_length: int | None = None) -> Ratios:
        texts, counts, sizes = self._questions(model.bundle, max_length)
        nats = np.zeros(len(counts))  # A word that lies inside another's piece has none of its own.
        nats[counts > 0] = counts[counts > 0] * guesses(model, texts, len(texts)).losses
        groups = np.arange(len(counts)) // _WORDS_TOGETHER
        return Ratios({METRIC: np.bincount(groups, nats) / np.log(2)}, np.bincount(groups, sizes))

    def _questions(self, model: Bundle, max_length: int | None) -> tuple[list[Blanked], np.ndarray, np.ndarray]:
        """Returns the examples to run, and each hidden word's numbers of pieces and of bytes."""
        tokenizer = model.tokenizer
        room = tokenizer.template.room(model.length_limit(max_length, LENGTH), is_pair=False)
        texts: list[Blanked] = []
        counts, sizes = [], []
        for passage in self.passages:
            words = hidden_words(passage)
            asked = _ask(passage, words, tokenizer)
            texts += _cut(asked, tokenizer, room, model.config.causal)
            counts.append(asked.counts)
            sizes.append(words.sizes)
        _check_known(texts, tokenizer)
        return texts, np.concatenate(counts), np.concatenate(sizes)


def read_passages(path: str, reading: sources.Reading, characters: int) -> tuple[list[str], bool]:
    """Returns up to that much text from all over a corpus, and whether it is the whole corpus."""
    opened = sources.open_sources(path, reading, sources.Selection.SCORING)
    if any(source.holds_records() for source in opened):
        raise UserError(f"{path} holds TFRecords, which are masked already. Give the text itself.")
    passages = list(sources.passages(opened, characters))
    looked_small = sum(item.text_size for source in opened for item in source.items) <= characters
    was_cut = sum(len(sentence) for passage in passages for sentence in passage) >= characters
    texts = [text for sentences in passages if (text := " ".join(sentences)).strip()]
    if not texts:
        raise UserError(f"{path} has no text to score.")
    return texts, looked_small and not was_cut


def hidden_words(passage: str) -> HiddenWords:
    """Chooses the words to hide: `_RATE` of them, and at least one."""
    spans = np.array([word.span() for word in _WORD.finditer(passage.rstrip())], int).reshape(-1, 2)
    # NumPy promises that its older generator will never change.
    generator = np.random.RandomState(zlib.crc32(_utf8(passage)))
    chosen = spans[np.sort(generator.permutation(len(spans))[: max(round(_RATE * len(spans)), 1)])]
    sizes = np.array([len(_utf8(passage[start:end])) for start, end in chosen], int)
    return HiddenWords(chosen, sizes, generator.random_sample(len(chosen)))


class _Asked(NamedTuple):
    ids: np.ndarray  # Of the whole passage.
    shown: np.ndarray  # The same, with masks.
    scored: np.ndarray  # The index of a piece of each hidden word that has any.
    counts: np.ndarray  # Each hidden word's number of pieces.


def _ask(passage: str, words: HiddenWords, tokenizer: Tokenizer) -> _Asked:
    """Masks each hidden word from its scored piece on. A piece belongs to the word that has its last character."""
    encoding = tokenizer.encode(passage)
    ids = np.array(encoding.ids, int)
    last_characters = np.maximum.accumulate([max(start, end - 1) for start, end in encoding.offsets] or [0])[: len(ids)]
    firsts, stops = np.searchsorted(last_characters, words.spans).T
    counts = stops - firsts
    scored = firsts + (words.draws * counts).astype(int)
    shown = ids.copy()
    for start, stop in zip(scored, stops, strict=True):
        shown[start:stop] = tokenizer.mask_id
    return _Asked(ids, shown, scored[counts > 0], counts)


def _cut(asked: _Asked, tokenizer: Tokenizer, room: int, causal: bool) -> Iterator[Blanked]:
    """Yields a passage as examples. A left-to-right model is shown all, and read at the token before each target."""
    ids, shown, scored, _ = asked
    for start in range(0, len(ids), room):
        first, stop = np.searchsorted(scored, [start, start + room])
        if first < stop:
            example = lay_out(tokenizer.template, (ids if causal else shown)[start : start + room].tolist())
            positions = scored[first:stop] - start + example.first.start
            yield Blanked(example, positions - 1 if causal else positions, ids[scored[first:stop]])


def _check_known(texts: Sequence[Blanked], tokenizer: Tokenizer) -> None:
    targets = [target for text in texts for target in text.targets]
    if targets.count(tokenizer.unk_id) >= MOSTLY_UNKNOWN * len(targets):
        raise UserError(
            "Most of the text is unknown to a model's vocabulary, so its score would mean nothing. Score it on text in "
            "a language that it knows, or choose a multilingual model."
        )


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
