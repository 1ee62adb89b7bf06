"""Text with fixed masks. They depend only on the text, the tokenizer and the length, so that models compare.

This is apart from the masking of training, which has options, and may change from one release to the next.
"""

import dataclasses
import hashlib
import zlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bertjax.probing.probe import Blanked
from bertjax.text.examples import Example, Template, lay_out
from bertjax.text.tokenizer import Tokenizer

RATE = 0.15


def examples(passages: Iterable[str], tokenizer: Tokenizer, length: int) -> Iterator[Example]:
    """Yields each passage cut into examples of up to `length` tokens. No piece is left out."""
    room = tokenizer.template.room(length, is_pair=False)
    for passage in passages:
        ids = tokenizer.encode(passage).ids
        for start in range(0, len(ids), room):
            yield lay_out(tokenizer.template, ids[start : start + room])


def masked(example: Example, tokenizer: Tokenizer) -> Blanked:
    """Hides `RATE` of the pieces, and at least one. Each becomes the mask token, so none can be copied."""
    ids = np.array(example.input_ids)
    candidates = np.flatnonzero(~tokenizer.is_special[ids])
    # NumPy promises that its older generator will never change.
    generator = np.random.RandomState(zlib.crc32(_bytes(ids)))
    count = max(round(RATE * len(candidates)), 1)
    positions = np.sort(generator.permutation(candidates)[:count])
    shown = ids.copy()
    shown[positions] = tokenizer.mask_id
    return Blanked(dataclasses.replace(example, input_ids=shown.tolist()), positions, ids[positions])


def joined(texts: Sequence[Blanked], template: Template, length: int) -> Iterator[Blanked]:
    """Yields the same texts with the same targets, end to end in examples of up to `length` tokens."""
    room = template.room(length, is_pair=False)
    ids: list[int] = []
    positions: list[np.ndarray] = []
    targets: list[np.ndarray] = []
    for text in texts:
        pieces = text.example.input_ids[text.example.first]
        if len(ids) + len(pieces) > room:
            yield Blanked(lay_out(template, ids), np.concatenate(positions), np.concatenate(targets))
            ids, positions, targets = [], [], []
        positions.append(text.positions + len(ids))
        targets.append(text.targets)
        ids += pieces
    yield Blanked(lay_out(template, ids), np.concatenate(positions), np.concatenate(targets))


def fingerprint(texts: Iterable[Blanked]) -> str:
    """The same for two evaluations only if they asked the same questions."""
    digest = hashlib.sha256()
    for text in texts:
        digest.update(_bytes(np.concatenate([text.example.input_ids, text.positions, text.targets])))
    return digest.hexdigest()[:16]


def _bytes(numbers: np.ndarray) -> bytes:
    return numbers.astype("<i4").tobytes()
