"""The token store: each source, tokenised once, whatever the length or recipe. CONTRIBUTING.md has the format.

A source's folder is named by the fingerprints of its text and of the tokenizer, so a store made from anything else is
never picked up. Its shards, end to end, are one sequence of ids in which a marker precedes every sentence.
Several runs may share a store, and a complete one may be read-only.
"""

import concurrent.futures
import hashlib
import logging
import os
from collections.abc import Sequence

from bertjax.data.corpus import listing, store_writer
from bertjax.data.corpus.blocks import Readable
from bertjax.data.corpus.shards import MANIFEST, ShardFolder, read_object, token_dtype
from bertjax.data.corpus.sources import HASHING_THREADS, Source
from bertjax.data.corpus.store_writer import Share
from bertjax.data.corpus.stored_tokens import SourceTokens, open_tokens
from bertjax.errors import UserError
from bertjax.system import files, hosts
from bertjax.text.tokenizer import Tokenizer

FORMAT_VERSION = 1

log = logging.getLogger(__name__)


def fingerprints(store: files.Path, sources: Sequence[Source], share: Share | None = None) -> list[str]:
    """Returns each source's fingerprint. Large files are hashed once, and again only when they are touched."""

    def compute() -> list[str]:
        file = store / "digests.json"
        known = read_object(file) or {}
        count_before = len(known)
        is_writable = files.is_writable(store)
        if share and is_writable:
            listing.mark_as_own(store)
            _hash_together(store / "digests", [item for source in sources for item in source.items], share, known)
        found = [source.fingerprint(known) for source in sources]
        if is_writable:
            listing.mark_as_own(store)
            if len(known) > count_before:
                files.write_json(file, dict(sorted(known.items())))
        return found

    return hosts.first(compute)


def ensure(store: files.Path, source: Source, fingerprint: str, tokenizer: Tokenizer) -> SourceTokens:
    """Opens a source's tokens, after writing whichever shards are missing. Every host takes a share."""
    folder = _folder(store, fingerprint, tokenizer)
    if not hosts.first(lambda: _is_complete(folder)):
        share = Share(hosts.index(), hosts.count())
        hosts.each(lambda: _write_shards(folder, source, tokenizer, share))
        if not hosts.first(lambda: _finish(folder, source, fingerprint, tokenizer)):
            raise OSError(f"Some shards in {folder} are missing. All hosts must share data.store.")
    manifest = files.read_json(folder / MANIFEST)
    files.check_version(manifest.get("format_version"), FORMAT_VERSION, folder / MANIFEST)
    if (manifest["corpus"], manifest["tokenizer"]) != (fingerprint, tokenizer.fingerprint):
        raise UserError(f"{folder} was made from another corpus or vocabulary. Delete it, and it will be rebuilt.")
    return open_tokens(source.name, folder, manifest)


def write_share(store: files.Path, source: Source, fingerprint: str, tokenizer: Tokenizer, share: Share) -> bool:
    """Writes one share of a source, with no other host. Returns whether the source is now complete.

    Each share looks for the others' shards after it has written its own, so the last one to end finds them all.
    """
    folder = _folder(store, fingerprint, tokenizer)
    if _is_complete(folder):
        return True
    _write_shards(folder, source, tokenizer, share)
    return _finish(folder, source, fingerprint, tokenizer)


def _folder(store: files.Path, fingerprint: str, tokenizer: Tokenizer) -> files.Path:
    return store / f"tokens-{fingerprint}-{tokenizer.fingerprint}"


def _is_complete(folder: files.Path) -> bool:
    return read_object(folder / MANIFEST) is not None


def _write_shards(folder: files.Path, source: Source, tokenizer: Tokenizer, share: Share) -> None:
    log.info("Tokenising %s into %s.", source.name, folder)
    groups = store_writer.groups_of(source.items)
    store_writer.write_shards(ShardFolder(folder), groups, tokenizer, share, show_progress=hosts.index() == 0)


def _finish(folder: files.Path, source: Source, fingerprint: str, tokenizer: Tokenizer) -> bool:
    """Writes the manifest if all the shards are there, and returns whether they are."""
    shards = ShardFolder(folder)
    contents = shards.contents(group_count=len(store_writer.groups_of(source.items)))
    if contents is None:
        return False
    if not any(record["tokens"] for record in contents.records):
        raise UserError(f"The corpus {source.name} is empty: it holds no text.")
    header = {
        "format_version": FORMAT_VERSION,
        "corpus": fingerprint,
        "tokenizer": tokenizer.fingerprint,
        "dtype": token_dtype(tokenizer).str,
    }
    shards.finish(header, contents)
    return True


def _hash_together(folder: files.Path, items: Sequence[Readable], share: Share, known: dict[str, str]) -> None:
    """Adds the slow digests to `known`. Every share needs them all, so each leaves its own in `folder` for the others.

    Each starts at another file. Shares that run together then hash each file about once, and none waits for another.
    """

    def digest_of(item: Readable) -> dict[str, str]:
        stamp = item.stamp()
        if stamp is None or stamp in known:
            return {}
        file = folder / f"{hashlib.sha256(os.fsencode(stamp)).hexdigest()[:32]}.json"
        found = read_object(file) or {}
        if stamp not in found:
            item.digest(found)
            files.write_json(file, found)
        return found

    first = len(items) * share.index // share.count
    with concurrent.futures.ThreadPoolExecutor(HASHING_THREADS) as threads:
        for found in threads.map(digest_of, [*items[first:], *items[:first]]):
            known.update(found)
