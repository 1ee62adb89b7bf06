"""Tells a document's language, with py3langid, whose model is in its package."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

from bertjax.errors import UserError

_FIRST_LOOK, _SECOND_LOOK = 600, 6000  # Characters.
_SHORT, _SURE = 200, 0.5  # A text of fewer characters has a language only with this probability.
_OTHER_CODES = {"nb": "no", "iw": "he", "in": "id", "fil": "tl"}


def parse(codes: str) -> tuple[str, ...]:
    """Returns the identifier's names for the languages of `--language`. A region or a script is left out."""
    found = set()
    for written in filter(None, map(str.strip, codes.split(","))):
        code, *_ = re.split("[-_]", written.lower())
        code = _OTHER_CODES.get(code, code)
        if code not in _identifier().labels:
            raise UserError(
                f"--language={written} is not a language that the identifier knows. Leave the flag out, or choose "
                f"from these ISO 639 codes: {' '.join(sorted(_identifier().labels))}."
            )
        found.add(code)
    return tuple(sorted(found))


def identify(lines: Sequence[str], wanted: Collection[str]) -> str | None:
    """Returns a document's language, or None if it is too short to tell. One look is enough for a `wanted` language.

    The longest lines are read first, since a page's menus are short and may be in another language.
    """
    text = " ".join(sorted(lines, key=len, reverse=True))
    language, probability = _identifier().classify(text[:_FIRST_LOOK])
    if len(text) < _SHORT and probability < _SURE:
        return None
    if language not in wanted and len(text) > _FIRST_LOOK:
        language, _ = _identifier().classify(text[:_SECOND_LOOK])
    return language


@functools.cache
def _identifier() -> Any:
    from py3langid import langid

    return langid.LanguageIdentifier.from_model_file(langid.MODEL_FILE, norm_probs=True)
