import shutil
import zlib

import numpy as np
import pytest
import support
from support import TOKENIZER
from support.fake_bucket import URL

from bertjax.data.corpus import stored_tokens
from bertjax.data.corpus.shards import MANIFEST
from bertjax.data.sampling import windows
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.data.sampling.recipe import RowRecipe
from bertjax.errors import UserError
from bertjax.system import cache, files

SHARDS = 4
SHARD_SENTENCES = 12_000
SENTENCE_TOKENS = 15


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """A source of 1.5 MB, as the first release stored one, and all that it holds."""
    folder = tmp_path_factory.mktemp("tokens")
    stored = np.random.default_rng(0).integers(9, 40, (SHARDS, SHARD_SENTENCES, 1 + SENTENCE_TOKENS)).astype("<u2")
    stored[:, :, 0] = 65534
    stored[:, ::20, 0] = 65535
    records = []
    for number, shard in enumerate(stored):
        counts = {"sentences": SHARD_SENTENCES, "tokens": SHARD_SENTENCES * SENTENCE_TOKENS}
        records.append({"name": f"{number:05}-00000", "crc32": zlib.crc32(shard.tobytes()), **counts})
        shard.tofile(folder / f"{number:05}-00000.tokens")
        files.write_json(folder / f"{number:05}-00000.json", records[-1])
    files.write_json(folder / MANIFEST, {"dtype": "<u2", "shards": records})
    return folder, stored.ravel()


@pytest.fixture
def in_bucket(bucket, written):
    return shutil.copytree(written[0], bucket.root / "store/tokens")


def start(store, spare=None):
    """What a run does with a source when it starts."""
    folder = files.path(store) / "tokens"
    tokens = stored_tokens.open_tokens("text", folder, files.read_json(folder / MANIFEST))
    return tokens.with_checked_reads([files.path(each) / "index" for each in (store, spare) if each])


def flip(file, place):
    content = bytearray(file.read_bytes())
    content[place] ^= 1
    file.write_bytes(content)


def test_any_range_reads_right_and_a_later_start_fetches_only_what_it_reads(bucket, in_bucket, written):
    _, stored = written
    start(f"{URL}/store")
    bucket.bytes_read = 0
    tokens = start(f"{URL}/store")
    assert tokens.read(100_000, 105_000).tolist() == stored[100_000:105_000].tolist()
    assert bucket.bytes_read < 25_000
    for first, size in np.random.default_rng(0).integers(0, [len(stored), 300_000], (20, 2)).tolist():
        np.testing.assert_array_equal(tokens.read(first, first + size), stored[first : first + size])


@pytest.mark.parametrize("where", ["bucket", "large on a disk"])
def test_damage_after_the_first_start_is_found_when_it_is_read(in_bucket, where, monkeypatch):
    monkeypatch.setattr(stored_tokens, "_SMALL_SOURCE_BYTES", 0)
    store = f"{URL}/store" if where == "bucket" else in_bucket.parent
    start(store)
    flip(in_bucket / "00000-00000.tokens", 200_001)
    tokens = start(store)
    tokens.read(0, 90_000)
    with pytest.raises(UserError, match="00000-00000.tokens is damaged"):
        tokens.read(99_990, 100_010)
    assert not (in_bucket / MANIFEST).exists()
    assert len(list(in_bucket.glob("*.json"))) == SHARDS - 1


def test_damage_before_the_first_start_never_gets_into_the_index(in_bucket):
    flip(in_bucket / "00002-00000.tokens", 7)
    with pytest.raises(UserError, match="00002-00000.tokens is missing, truncated or damaged"):
        start(f"{URL}/store")
    assert not list(in_bucket.parent.glob("index/*"))


def test_a_damaged_copy_or_index_is_replaced_and_the_store_is_not_blamed(in_bucket, written):
    expected = written[1][:5000].tolist()
    start(f"{URL}/store").read(0, 5000)
    (copy,), (index,) = cache.folder().iterdir(), in_bucket.parent.glob("index/*")
    sound = index.read_bytes()
    flip(copy, 9)
    for damaged in (b"", sound[:-40], sound[:300] + bytes(8) + sound[308:]):
        index.write_bytes(damaged)
        assert start(f"{URL}/store").read(0, 5000).tolist() == expected
        assert index.read_bytes() == sound


def test_a_read_only_store_is_gone_through_once_too(bucket, in_bucket, tmp_path):
    bucket.read_only = f"{URL}/store"
    start(f"{URL}/store", spare=tmp_path / "run")
    bucket.bytes_read = 0
    tokens = start(f"{URL}/store", spare=tmp_path / "run")
    assert bucket.bytes_read < 2000 and not (in_bucket.parent / "index").exists()
    flip(in_bucket / "00000-00000.tokens", 9)
    with pytest.raises(UserError, match="is damaged"):
        tokens.read(0, 10)


@pytest.mark.parametrize("parallel", [False, True])
def test_a_store_ten_times_the_cache_gives_an_epoch_and_each_host_fetches_its_share(
    bucket, in_bucket, written, monkeypatch, parallel
):
    size = written[1].nbytes
    monkeypatch.setenv("BERTJAX_CACHE_GB", str(size / 10 / 1e9))
    monkeypatch.setattr(windows, "_WANTED_SECTIONS", 64)
    monkeypatch.setattr(windows, "_SMALLEST_WINDOW_TOKENS", 1 << 15)
    monkeypatch.setattr(windows, "_FEWEST_WINDOW_SECTIONS", 2)
    recipe = RowRecipe(128, None, "documents")
    local, remote = (
        Pipeline(Parts([start(store)], 0.01), TOKENIZER, recipe, 32, [0])
        for store in (in_bucket.parent, f"{URL}/store")
    )
    steps = round(1 / local.use(1)[0].epochs)
    disk_use, keep = [], cache.keep

    def keep_and_measure(*arguments):
        keep(*arguments)
        with cache._lock:
            disk_use.append(sum(file.stat().st_size for file in cache.folder().iterdir()))

    monkeypatch.setattr(cache, "keep", keep_and_measure)
    for rows in np.split(np.arange(32), 4):
        bucket.bytes_read = 0
        found, expected = remote.batches(0, steps, rows, parallel), local.batches(0, steps, rows, parallel=False)
        for batch, expected_batch in zip(found, expected, strict=True):
            assert batch["input_ids"].tobytes() == expected_batch["input_ids"].tobytes()
        assert 0.15 * size < bucket.bytes_read < 0.55 * size  # A quarter, in whole windows and pages.
    assert size / 20 < max(disk_use) <= size / 10


def test_a_damaged_shard_in_a_bucket_is_rebuilt_by_the_same_command(bucket, tmp_path, capsys):
    flags = [*support.write_inputs(tmp_path), f"--config.data.store={URL}/store", f"--workdir={tmp_path}/run"]
    assert support.run_prepare(*flags) == 0
    (shard,) = bucket.root.glob("store/*/*.tokens")
    sound = shard.read_bytes()
    flip(shard, 100)
    shutil.rmtree(cache.folder())
    assert support.run_prepare(*flags) == 1 and "is damaged" in capsys.readouterr().err
    assert support.run_prepare(*flags) == 0 and shard.read_bytes() == sound
