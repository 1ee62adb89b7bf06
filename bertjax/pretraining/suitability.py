"""Refuses a shipped config's vocabulary or length where it does not suit the corpus. What the user chose stands.

The corpus is judged in seconds, from the openings of a few files.
"""

import itertools
import math
import random
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.corpus import tokenize
from bertjax.data.corpus.sources import Source
from bertjax.errors import UserError
from bertjax.pretraining.recipe import Recipe, Settings
from bertjax.text.tokenizer import Tokenizer

MOST_EPOCHS = 100  # BERT's paper makes 40, and ALBERT's about 80.

# English takes 1.1 to 1.4 pieces a word of BERT's vocabulary, and other languages 1.7 or more.
_MOST_PIECES_A_WORD = 1.5
_MOST_UNKNOWN = 0.1
_MOST_UNKNOWN_IF_CHOSEN = 0.25
_KNOWN_TOKENS = {"tfds:wikipedia/20230601.en": 5e9}  # Roughly, from its 20 GB of text.
_FEWEST_FILES, _MOST_FILES = 8, 200
_CHARACTERS = 200_000  # About this many are tokenised.


def vocabulary_key(settings: Settings) -> str:
    """Returns the key whose value brings the run's vocabulary."""
    return "init" if settings.init else next(iter(settings.companions), "data.vocab")


class Glance(NamedTuple):
    tokens: float  # In the whole corpus.
    pieces_per_word: float
    unknown_rate: float


def check_vocabulary(settings: Settings, corpus: Glance) -> None:
    """One that the user chose is refused only if the model could not read much of the text at all."""
    key = vocabulary_key(settings)
    is_chosen = key in settings.chosen_by_user
    if corpus.unknown_rate > (_MOST_UNKNOWN_IF_CHOSEN if is_chosen else _MOST_UNKNOWN):
        problem = f"{corpus.unknown_rate:.0%} of its tokens are unknown"
    elif corpus.pieces_per_word > _MOST_PIECES_A_WORD and not is_chosen:
        problem = f"it takes {corpus.pieces_per_word:.1f} pieces a word, where English takes about 1.2"
    else:
        return
    if key == "data.vocab":
        name, cure = settings.data.vocab, "To learn one from the corpus, set --config.data.vocab= to nothing."
    else:
        name = settings.init or settings.companions[key].name
        cure = f"Give --config.{key} a model of the corpus's language, or one such as FacebookAI/xlm-roberta-base."
    if not is_chosen and corpus.unknown_rate <= _MOST_UNKNOWN_IF_CHOSEN:
        cure += f" To keep this one, name it yourself: --config.{key}={name}."
    raise UserError(f"The vocabulary of {key}={name} does not suit the corpus: {problem}. {cure}")


def check_epochs(settings: Settings, epochs: float) -> None:
    if epochs <= MOST_EPOCHS or settings.has_begun or "steps" in settings.chosen_by_user:
        return
    fitting_steps = int(settings.steps * 40 / epochs)
    raise UserError(
        f"This config's {settings.steps:,} steps would read the corpus about {epochs:,.0f} times, and the model would "
        f"learn it by heart. Add text, or choose the steps yourself: --config.steps={max(fitting_steps, 2)} reads it "
        "as often as BERT's paper did."
    )


def check_known_corpus(settings: Settings, recipe: Recipe) -> None:
    """Checks the epochs over a corpus whose size is known without opening it, as the shipped configs' is."""
    name, _, _ = settings.data.corpus.partition("@")
    if name in _KNOWN_TOKENS and "," not in settings.data.corpus:
        check_epochs(settings, recipe.token_slots() / _KNOWN_TOKENS[name])


def glance_at(sources: Sequence[Source], tokenizer: Tokenizer) -> Glance | None:
    """Returns the same estimate on every host, or None if the files that it opens hold no text."""
    items = [item for source in sources for item in source.items if item.text_size]
    rng = random.Random(0)
    items.sort(key=lambda item: rng.expovariate(item.text_size))  # A shuffle in which large files tend to come first.

    sentences: list[str] = []
    characters = size_read = 0
    for count, item in enumerate(items[:_MOST_FILES], start=1):
        blocks = list(itertools.islice(item.blocks(), 2))
        found = [sentence for block in blocks[:1] for sentence in block.read().sentences if sentence]
        sentences += found
        characters += sum(map(len, found))
        size_read += blocks[0].size if len(blocks) > 1 else item.text_size
        if count >= _FEWEST_FILES and characters >= _CHARACTERS:
            break
    if not characters:
        return None

    sample = [sentence[:_CHARACTERS] for sentence in sentences[:: math.ceil(characters / _CHARACTERS)]]
    ids, lengths = tokenize.sentence_encoder(tokenizer)([tokenize.EncodedSentence(text, False) for text in sample])
    if not len(ids):
        return None
    corpus_characters = characters / size_read * sum(item.text_size for item in items)
    starts_word = tokenizer.starts_word[ids]
    starts_word[(np.cumsum(lengths) - lengths)[lengths > 0]] = True
    return Glance(
        tokens=len(ids) / sum(map(len, sample)) * corpus_characters,
        pieces_per_word=len(ids) / int(starts_word.sum()),
        unknown_rate=float(np.mean(ids == tokenizer.unk_id)),
    )
