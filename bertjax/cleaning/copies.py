"""Finds copies, near copies and repeated lines: the hashes of each document, and the join over all of them.

Two documents are near copies if their MinHash signatures of five-word runs agree in a whole band. That happens with a
chance of 1 - (1 - J^9)^24 at a Jaccard similarity of J: 97% at 0.8, 63% at 0.7 and 5% at 0.5. Of each group the first
document stays. Lines are counted in the documents that are left, so that a copy does not make its text boilerplate.
"""

import contextlib
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow
import rensa
import xxhash

from bertjax.cleaning.words import hash_of
from bertjax.errors import UserError
from bertjax.system import workers

COPY, NEAR_COPY = "copy", "near_copy"
MANY_DOCUMENTS = 10  # A line that is in so many is boilerplate.
_RUN_WORDS = 5
_BANDS, _BAND_SIZE = 24, 9
_SPEECH = tuple("\"'“„‚‘«»‹›「『")  # Many stories have the line “No.”
_MEGABYTES_A_CORE = 128

_HASHES = pyarrow.list_(pyarrow.uint64())
SCHEMA = pyarrow.schema({"whole": pyarrow.uint64(), "bands": _HASHES, "lines": _HASHES})

_JOIN = f"""
CREATE TABLE copies AS
    SELECT id FROM documents JOIN (SELECT whole, min(id) AS first FROM documents GROUP BY whole HAVING count(*) > 1)
    USING (whole) WHERE id > first;
CREATE VIEW bands AS SELECT id, unnest(bands) AS band FROM (FROM documents ANTI JOIN copies USING (id));
CREATE TABLE near_copies AS
    SELECT DISTINCT id FROM bands JOIN (SELECT band, min(id) AS first FROM bands GROUP BY band HAVING count(*) > 1)
    USING (band) WHERE id > first;
CREATE TABLE dropped AS
    SELECT id, '{COPY}' AS reason FROM copies UNION ALL SELECT id, '{NEAR_COPY}' FROM near_copies ORDER BY id;
CREATE VIEW lines AS SELECT id, unnest(lines) AS line FROM (FROM documents ANTI JOIN dropped USING (id));
CREATE TABLE repeated AS
    SELECT DISTINCT id >> 32 AS part, line FROM lines
    SEMI JOIN (SELECT line FROM lines GROUP BY line HAVING count(*) >= {MANY_DOCUMENTS}) USING (line) ORDER BY part;
"""


class Repeats(NamedTuple):
    """What the join found in one part."""

    dropped: dict[int, str]  # The reason, by the document's index in the part.
    lines: frozenset[int]  # The hashes of the boilerplate.


def hashes_of(lines: Sequence[str], words: Sequence[str]) -> dict[str, Any]:
    """Returns a document's row of `SCHEMA`."""
    text = "\n".join(lines)
    runs = list(map(" ".join, zip(*(words[start:] for start in range(_RUN_WORDS)), strict=False)))
    minhash = rensa.RMinHash(_BANDS * _BAND_SIZE, 1)
    minhash.update(runs or [" ".join(words) or text])
    bands = np.array(minhash.digest(), np.uint64).reshape(_BANDS, _BAND_SIZE)
    return {
        "whole": hash_of(text),
        "bands": [xxhash.xxh3_64_intdigest(band, seed) for seed, band in enumerate(bands)],
        "lines": list({hash_of(line) for line in lines if not line.startswith(_SPEECH)}),
    }


class Joined:
    """The result of the join, which stays in the database since it may be larger than memory."""

    def __init__(self, database: Any):
        self._database = database

    def repeats_in(self, part: int) -> Repeats:
        first = part << 32
        query = self._database.execute
        dropped = query("FROM dropped WHERE id >= ? AND id < ?", [first, first + (1 << 32)]).fetchall()
        lines = query("SELECT line FROM repeated WHERE part = ?", [part]).fetchall()
        return Repeats({number - first: reason for number, reason in dropped}, frozenset(line for (line,) in lines))


@contextlib.contextmanager
def join(parts: Iterable[pyarrow.Table], scratch: str | None) -> Iterator[Joined]:
    """Joins a table of `SCHEMA` for each part, in order. What outgrows memory goes to a new folder in `scratch`."""
    import duckdb

    def batches() -> Iterator[pyarrow.RecordBatch]:
        for number, part in enumerate(parts):
            ids = pyarrow.array((number << 32) + np.arange(len(part), dtype=np.int64))
            yield from part.append_column("id", ids).to_batches()

    cores = workers.cores()
    settings: dict[str, Any] = {"threads": cores, "memory_limit": f"{_MEGABYTES_A_CORE * (cores + 1)}MB"}
    schema = SCHEMA.append(pyarrow.field("id", pyarrow.int64()))
    with (
        tempfile.TemporaryDirectory(prefix="join-", dir=scratch) as folder,
        contextlib.closing(duckdb.connect(f"{folder}/hashes.duckdb", config=settings)) as database,
    ):
        database.execute("SET enable_progress_bar = false; SET autoinstall_known_extensions = false")
        database.register("arriving", pyarrow.RecordBatchReader.from_batches(schema, batches()))
        try:
            database.execute("CREATE TABLE documents AS FROM arriving")
            database.execute(_JOIN)
        except duckdb.Error as error:  # Such as a full disk.
            reason, _, _ = str(error).partition("\n")
            raise UserError(f"The search for copies failed in {folder}: {reason}") from error
        yield Joined(database)
