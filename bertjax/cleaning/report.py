"""What a cleaning dropped and why: its counts and samples, report.json, and the page that shows the samples."""

import collections
import dataclasses
from collections.abc import Iterator
from typing import Any

from bertjax.cleaning import quality
from bertjax.cleaning.copies import COPY, MANY_DOCUMENTS, NEAR_COPY
from bertjax.cleaning.words import hash_of
from bertjax.system import markup
from bertjax.system.markup import tag

LANGUAGE, TEST_OVERLAP, ONLY_REPEATED_LINES = "language", "test_overlap", "only_repeated_lines"
MEANINGS = {
    LANGUAGE: "In another language",
    TEST_OVERLAP: "Overlaps a file of --exclude",
    COPY: "The same as an earlier document",
    NEAR_COPY: "Nearly the same as an earlier document",
    ONLY_REPEATED_LINES: "Nothing was left once the repeated lines had gone",
    **{name: rule.meaning for name, rule in quality.RULES.items()},
}
_LINES = "repeated_lines"  # Among the counts and the samples.
_SAMPLES, _SAMPLE_CHARACTERS = 20, 600


def _counter() -> Any:
    return dataclasses.field(default_factory=collections.Counter)


@dataclasses.dataclass
class Ledger:
    """The counts and samples of one part or of many. The samples are those with the lowest hashes, in any order."""

    counts: collections.Counter[str] = _counter()
    dropped: collections.Counter[str] = _counter()  # Documents, by reason.
    other_languages: collections.Counter[str] = _counter()
    samples: dict[str, list[str]] = dataclasses.field(default_factory=dict)

    def drop(self, reason: str, text: str) -> None:
        self.dropped[reason] += 1
        self._sample(reason, text)

    def drop_line(self, line: str) -> None:
        self.counts[_LINES] += 1
        self._sample(_LINES, line)

    def add(self, stored: dict[str, Any]) -> None:
        """Adds another ledger, as `vars` gives it and JSON stores it."""
        for name in ("counts", "dropped", "other_languages"):
            getattr(self, name).update(stored[name])
        for reason, texts in stored["samples"].items():
            for text in texts:
                self._sample(reason, text)

    def report(self) -> dict[str, Any]:
        return {
            "read": self.counts["read"],
            "kept": self.counts["kept"],
            "dropped": {reason: self.dropped[reason] for reason in MEANINGS if self.dropped[reason]},
            **{name: self.counts[name] for name in (_LINES, "characters_read", "characters_kept")},
            "other_languages": dict(sorted(self.other_languages.items(), key=lambda entry: (-entry[1], entry[0]))),
        }

    def summary(self) -> list[str]:
        """Returns some lines for a person."""
        report, counts = self.report(), self.counts
        share = counts["characters_kept"] / max(counts["characters_read"], 1)
        lines = [f"Kept {counts['kept']:,} of {counts['read']:,} documents, and {share:.1%} of the text."]
        for reason, count in report["dropped"].items():
            meaning = MEANINGS[reason]
            if reason == LANGUAGE:
                meaning += f", mostly {', '.join(list(report['other_languages'])[:3])}"
            lines.append(f"  {reason}: {count:,}. {meaning}.")
        if counts[_LINES]:
            lines.append(f"  {counts[_LINES]:,} lines went, since each was in {MANY_DOCUMENTS} documents or more.")
        return lines

    def page(self) -> bytes:
        title = "What bertjax clean dropped"
        return markup.page(title, [tag("h1", title), *map(markup.note, self.summary()), *self._sections()])

    def _sections(self) -> Iterator[str]:
        for reason, meaning in {**MEANINGS, _LINES: "Lines that were in many documents"}.items():
            if texts := self.samples.get(reason):
                yield tag("h2", f"{meaning} ({reason})")
                yield markup.table((), [[tag("div", text, style="white-space:pre-wrap")] for text in texts])

    def _sample(self, reason: str, text: str) -> None:
        samples, text = self.samples.setdefault(reason, []), text[:_SAMPLE_CHARACTERS]
        if text not in samples and (len(samples) < _SAMPLES or hash_of(text) < hash_of(samples[-1])):
            samples[:] = sorted([*samples, text], key=hash_of)[:_SAMPLES]
