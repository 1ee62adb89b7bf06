"""A whole cleaning: the checks, a trial on a sample, the two passes and the report."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

import rensa

from bertjax.cleaning import copies, language, overlap, parts, passes, quality, rules
from bertjax.cleaning.passes import WORK, OutputFolder
from bertjax.cleaning.quality import WebLimits
from bertjax.cleaning.report import Ledger
from bertjax.data.corpus import listing, sample, sources, store, store_writer
from bertjax.data.corpus.blocks import Readable
from bertjax.data.corpus.layouts import Reading
from bertjax.data.corpus.shards import read_object
from bertjax.data.corpus.store_writer import Share
from bertjax.errors import UserError
from bertjax.system import files, lock

FORMAT_VERSION = 1
_SAMPLE_BYTES = 4_000_000
_LEAST_KEPT = 0.02  # Of the sample's documents that are no copies.
_LONG_DOCUMENT = 1_000_000  # Characters.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class CleaningRequest:
    corpus: str
    reading: Reading = Reading()
    language: str = ""
    web: bool = False
    exclude: Sequence[str] = ()
    allow_few: bool = False


def clean(request: CleaningRequest, output: files.PathLike, share: Share) -> None:
    """Does one share of a cleaning, and finishes it if no other share is missing."""
    folder = OutputFolder(files.path(output))
    found = sources.open_sources(request.corpus, request.reading, sources.Selection.CLEANING)
    _check_places(found, folder.path)
    excluded = overlap.read(request.exclude, request.reading.encoding) if request.exclude else None
    screen = rules.Screen(language.parse(request.language), excluded)
    items = [item for source in found for item in source.items]

    stored = read_object(folder.path / listing.CLEANING)
    limits = None if stored else _try_on_a_sample(items, screen, request)
    job = {
        "corpus": store.fingerprints(folder.path / WORK, found, share),
        "language": list(screen.languages),
        "web": request.web,
        "exclude": excluded and excluded.fingerprint(),
        "minhash": rensa.RMinHash.ALGORITHM_VERSION,
    }
    if stored:
        limits = _stored_limits(stored, job, folder.path)
    else:
        record = {"format_version": FORMAT_VERSION, "job": job, "limits": limits and vars(limits)}
        files.write_json(folder.path / listing.CLEANING, record)

    groups = store_writer.groups_of(items)
    if not _is_finished(folder):
        passes.screen(folder, groups, screen, share)
    if _is_finished(folder):
        log.info("%s is finished already.", output)
        (folder.path / WORK).rmtree(missing_ok=True)
    elif (names := folder.screened_parts(groups)) is None:
        log.info("Share %s is done. The last share to end finishes %s.", share, output)
    else:
        _finish(folder, names, limits)


def _check_places(found: Sequence[sources.Source], output: files.Path) -> None:
    if found[0].holds_records():
        raise UserError("The corpus holds masked TFRecords, which have no text to clean.")
    place = files.absolute(output)
    for source in found:
        if not source.name.startswith(("tfds:", "builtin:")) and place.is_relative_to(files.absolute(source.name)):
            raise UserError(f"--output {output} is inside the corpus {source.name}. Name a folder outside it.")
    if output.exists() and not (output / listing.CLEANING).exists():
        being_made = (WORK, listing.CLEANING, f".{listing.CLEANING}")  # By another share, just now.
        if not output.is_dir() or any(not entry.name.startswith(being_made) for entry in output.iterdir()):
            raise UserError(f"{output} already exists, and is never overwritten. Name a new or empty folder.")


def _try_on_a_sample(items: Sequence[Readable], screen: rules.Screen, request: CleaningRequest) -> WebLimits | None:
    """Refuses flags that would keep almost nothing. Returns the limits of `--web`, if it was asked for."""
    if not (screen.languages or screen.excluded or request.web):
        return None
    ledger = Ledger()
    table = screen(list(sample.drawn(items, _SAMPLE_BYTES, parts.documents_in)), ledger)
    with copies.join([table.select(copies.SCHEMA.names)], scratch=None) as joined:
        texts, repeats = table["text"].to_pylist(), joined.repeats_in(0)
    limits = quality.limits_for(list(rules.kept_of(texts, repeats, None, Ledger()))) if request.web else None
    kept = sum(1 for _ in rules.kept_of(texts, repeats, limits, ledger))
    if kept < _LEAST_KEPT * (ledger.counts["read"] - len(repeats.dropped)) and not request.allow_few:
        raise UserError(
            "This would keep almost nothing. In a sample of the corpus:\n"
            + "\n".join(ledger.summary())
            + "\nChange the flag that drops most, or add --allow-few if that is what you want."
        )
    return limits


def _stored_limits(stored: dict[str, Any], job: dict[str, Any], output: files.Path) -> WebLimits | None:
    """Returns the limits that this cleaning began with. Refuses a folder that holds another."""
    files.check_version(stored.get("format_version"), FORMAT_VERSION, output / listing.CLEANING)
    if changed := [name for name in job if job[name] != stored["job"].get(name)]:
        raise UserError(f"{output} holds a cleaning with another {' and '.join(changed)}. Name a new folder.")
    return stored["limits"] and WebLimits(**stored["limits"])


def _is_finished(folder: OutputFolder) -> bool:
    return files.has_content(folder.path / listing.CLEANING_REPORT)


def _finish(folder: OutputFolder, names: Sequence[str], limits: WebLimits | None) -> None:
    work = folder.path / WORK
    try:
        with lock.hold(work):
            if not _is_finished(folder):
                for left_by_a_kill in work.glob("join-*"):
                    left_by_a_kill.rmtree()
                _report(folder.path, passes.write(folder, names, limits), limits)
    except lock.InUse:
        log.info("Another job is finishing %s.", folder.path)
        return
    work.rmtree(missing_ok=True)


def _report(output: files.Path, ledger: Ledger, limits: WebLimits | None) -> None:
    if not ledger.counts["read"]:
        raise UserError("The corpus is empty: it holds no text.")
    summary = "\n".join(ledger.summary())
    page = output / listing.DROPPED_PAGE
    files.write_bytes(page, ledger.page())
    if not ledger.counts["kept"]:
        raise UserError(f"Nothing is left of the corpus. {page} has samples.\n{summary}")
    report = {"format_version": FORMAT_VERSION, **ledger.report(), **({"web": vars(limits)} if limits else {})}
    files.write_json(output / listing.CLEANING_REPORT, report)
    log.info("%s\nWrote the corpus to %s. %s has samples of what went.", summary, output, page)
    if ledger.counts["characters_read"] > _LONG_DOCUMENT * ledger.counts["read"]:
        log.info("These documents are very long. If each line is a document, clean again with --layout documents.")
