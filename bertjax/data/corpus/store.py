"""The token store: each source, tokenised once, whatever the length or recipe. docs/formats.md has the format.

A source's folder is named by the fingerprints of its text and of the tokenizer, so a store made from anything else is
never picked up. Its shards, end to end, are one stream of ids in which a marker precedes every sentence.
"""

import concurrent.futures
import dataclasses
import logging
import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertjax.data.corpus.sources import Source
from bertjax.errors import UserError
from bertjax.system import files, hosts
from bertjax.text.tokenizer import Tokenizer

FORMAT_VERSION = 1
MAX_SENTENCE_TOKENS = 256  # Longer ones are stored as several, so that truncating a pair loses little text.

log = logging.getLogger(__name__)


def token_dtype(tokenizer: Tokenizer) -> np.dtype:
    return np.dtype("<u2" if len(tokenizer) <= 2**16 - 2 else "<u4")


def markers(dtype: np.dtype) -> tuple[int, int]:
    """The values that precede a sentence, and a document's first sentence: the two largest of the type."""
    return np.iinfo(dtype).max - 1, np.iinfo(dtype).max


@dataclasses.dataclass(frozen=True)
class SourceTokens:
    """One source's tokens. Reads go to the files, so memory does not grow with the corpus."""

    name: str
    manifest: dict[str, Any]
    paths: list[str]
    starts: np.ndarray  # Of each shard in the stream, and at the end its length.

    @property
    def dtype(self) -> np.dtype:
        return np.dtype(self.manifest["dtype"])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        pieces, stop = [np.empty(0, self.dtype)], min(stop, len(self))
        while start < stop:
            shard = int(np.searchsorted(self.starts, start, "right")) - 1
            count = min(stop, int(self.starts[shard + 1])) - start
            offset = (start - int(self.starts[shard])) * self.dtype.itemsize
            pieces.append(np.fromfile(self.paths[shard], self.dtype, count, offset=offset))
            start += count
        return np.concatenate(pieces)


def fingerprints(store: files.Path, sources: Sequence[Source]) -> list[str]:
    """Each source's fingerprint. Large files are hashed once, and again only when they are touched."""

    def compute() -> list[str]:
        file = store / "digests.json"
        known = files.read_json(file) if file.exists() else {}
        before = len(known)
        found = [source.fingerprint(known) for source in sources]
        if len(known) > before:
            files.write_json(file, known)
        return found

    return hosts.first(compute)


def ensure(store: files.Path, source: Source, fingerprint: str, tokenizer: Tokenizer) -> SourceTokens:
    """Opens a source's tokens, after writing whichever shards are missing. Every host takes a share."""
    folder = store / f"tokens-{fingerprint}-{tokenizer.fingerprint}"
    file = folder / "manifest.json"
    if not hosts.first(file.exists):
        from bertjax.data.corpus import tokenizing

        log.info("Tokenising %s into %s.", source.name, folder)
        hosts.each(lambda: tokenizing.write_shards(folder, source, tokenizer))

        def finish() -> None:
            shards = tokenizing.list_shards(folder, source)
            if not any(shard["tokens"] for shard in shards):
                raise UserError(f"The corpus {source.name} is empty: it holds no text.")
            header = {"format_version": FORMAT_VERSION, "corpus": fingerprint, "tokenizer": tokenizer.fingerprint}
            files.write_json(file, header | {"dtype": token_dtype(tokenizer).str, "shards": shards})

        hosts.first(finish)
    manifest = files.read_json(file)
    files.check_version(manifest.get("format_version"), FORMAT_VERSION, file)
    if (manifest["corpus"], manifest["tokenizer"]) != (fingerprint, tokenizer.fingerprint):
        raise UserError(f"{folder} was made from another corpus or vocabulary. Delete it, and it will be rebuilt.")

    paths: list[str] = []
    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        hosts.each(lambda: paths.extend(threads.map(lambda shard: _verified(folder, shard), manifest["shards"])))
    sizes = [shard["tokens"] + shard["sentences"] for shard in manifest["shards"]]
    return SourceTokens(source.name, manifest, paths, np.cumsum([0, *sizes]))


def _verified(folder: files.Path, shard: dict[str, Any]) -> str:
    """A local path to the shard. A damaged one loses its record, so that the next start writes it again."""
    file = folder / f"{shard['name']}.tokens"
    if file.exists() and zlib.crc32(files.path(path := files.local_copy(file)).read_bytes()) == shard["crc32"]:
        return path
    files.drop_local_copy(file)
    for record in (folder / "manifest.json", folder / f"{shard['name']}.json"):
        record.unlink(missing_ok=True)
    raise UserError(f"The shard {file} is missing, truncated or damaged. Run the command again to rebuild it.")
