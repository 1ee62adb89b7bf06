"""What is done to the documents of one part: before the join, and after it."""

import dataclasses
from collections.abc import Iterator, Sequence

import pyarrow

from bertjax.cleaning import copies, language
from bertjax.cleaning.copies import Repeats
from bertjax.cleaning.overlap import Excluded
from bertjax.cleaning.parts import Document
from bertjax.cleaning.quality import WebLimits
from bertjax.cleaning.report import LANGUAGE, ONLY_REPEATED_LINES, TEST_OVERLAP, Ledger
from bertjax.cleaning.words import hash_of, words_of

_SCHEMA = copies.SCHEMA.append(pyarrow.field("text", pyarrow.large_string()))


@dataclasses.dataclass(frozen=True)
class Screen:
    """The rules that need nothing but the document itself."""

    languages: tuple[str, ...] = ()
    excluded: Excluded | None = None

    def __call__(self, documents: Sequence[Document], ledger: Ledger) -> pyarrow.Table:
        """Returns the text and the hashes of the documents that pass."""
        rows = []
        for lines in documents:
            text = "\n".join(lines)
            ledger.counts.update({"read": 1, "characters_read": len(text)})
            found = language.identify(lines, self.languages) if self.languages else None
            if found and found not in self.languages:
                ledger.other_languages[found] += 1
                ledger.drop(LANGUAGE, text)
                continue
            words = words_of(text)
            if self.excluded and self.excluded.overlaps(words):
                ledger.drop(TEST_OVERLAP, text)
                continue
            rows.append(copies.hashes_of(lines, words) | {"text": text})
        return pyarrow.Table.from_pylist(rows, _SCHEMA)


def kept_of(texts: Sequence[str], repeats: Repeats, limits: WebLimits | None, ledger: Ledger) -> Iterator[Document]:
    """Yields what stays of the texts that `Screen` passed. Quality is judged once the boilerplate has gone."""
    for index, text in enumerate(texts):
        if index in repeats.dropped:
            ledger.drop(repeats.dropped[index], text)
            continue
        lines = []
        for line in text.split("\n"):
            if repeats.lines and hash_of(line) in repeats.lines:
                ledger.drop_line(line)
            else:
                lines.append(line)
        if not lines:
            ledger.drop(ONLY_REPEATED_LINES, text)
        elif limits and (rule := limits.broken_rule(lines)):
            ledger.drop(rule, "\n".join(lines))
        else:
            ledger.counts.update({"kept": 1, "characters_kept": sum(map(len, lines)) + len(lines) - 1})
            yield lines
