"""`prepare --shard`, and workers: however the work is divided, the store has the same bytes."""

import collections
import itertools

import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from bertjax.data.corpus import blocks, store_writer
from bertjax.data.corpus.shards import ShardFolder


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    """Runs `prepare` into a store of that name. The corpus has one large file and some small ones."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(store_writer, "JOBS_PER_SHARD", 2)
    monkeypatch.setattr(store_writer, "GROUP_BYTES", 3000)
    (tmp_path / "corpus").mkdir()
    for number, count in enumerate([2, 60, 3, 3, 8, 1]):
        (tmp_path / f"corpus/{number}.txt").write_text(support.as_lines(support.documents(count, seed=number)))
    flags = [f"--config={support.NANO}", f"--config.data.corpus={tmp_path / 'corpus'}", "--config.data.vocab_size=60"]

    def run(store, *more):
        return support.run_prepare(
            *flags, f"--config.data.store={tmp_path / store}", f"--workdir={tmp_path}/run", *more
        )

    return run


def tokens_in(store):
    files = [*store.glob("tokens-*/*"), *store.glob("vocab-*/*")]
    return {file.relative_to(store): file.read_bytes() for file in files}


def test_three_shares_in_any_order_twice_or_killed_write_what_one_job_does(prepare, tmp_path, monkeypatch, capsys):
    assert prepare("one") == 0
    assert prepare("three", "--shard=2/3") == prepare("three", "--shard=2/3") == 0
    assert "still lacks other shares" in capsys.readouterr().err

    write, calls = ShardFolder.write_shard, itertools.count()

    def die_in_the_second(folder, *arguments):
        if next(calls) == 1:
            (folder.path / ".half.partial").write_bytes(b"half")
            raise KeyboardInterrupt
        write(folder, *arguments)

    with monkeypatch.context() as patch:
        patch.setattr(ShardFolder, "write_shard", die_in_the_second)
        assert prepare("three", "--shard=0/3") == 130
    assert prepare("three", "--shard=1/3") == 0
    assert not list(tmp_path.glob("three/*/manifest.json"))
    assert prepare("three", "--shard=0/3") == 0
    assert "and so are all the others" in capsys.readouterr().err

    assert len(tokens_in(tmp_path / "one")) > 20
    assert tokens_in(tmp_path / "three") == tokens_in(tmp_path / "one")
    assert prepare("three") == 0 and "Tokenising" not in capsys.readouterr().err


def test_a_plain_prepare_does_the_shares_that_never_ran(prepare, tmp_path):
    assert prepare("one") == prepare("rest", "--shard=3/7") == prepare("rest") == 0
    assert tokens_in(tmp_path / "rest") == tokens_in(tmp_path / "one")


@pytest.mark.parametrize("kind", ["wordpiece", "unigram"])
def test_worker_processes_write_what_one_thread_does(prepare, tmp_path, monkeypatch, capsys, kind):
    assert prepare("one", f"--config.data.tokenizer={kind}") == 0
    monkeypatch.setattr(store_writer, "BYTES_PER_WORKER", 1)
    monkeypatch.setenv("BERTJAX_CORES", "2")
    assert prepare("two", f"--config.data.tokenizer={kind}") == 0
    assert "Only one core" not in capsys.readouterr().err
    assert tokens_in(tmp_path / "two") == tokens_in(tmp_path / "one")


@pytest.mark.parametrize("flags", [["--shard=3/3"], ["--shard=1"], ["--shard=-1/2"], ["--shard=0/2", "--process-id=0"]])
def test_a_mistaken_share_is_refused_before_any_work(prepare, tmp_path, capsys, flags):
    assert prepare("store", *flags) == 1
    assert "--shard" in capsys.readouterr().err and not (tmp_path / "store").exists()


@given(st.lists(st.integers(1, 1000), min_size=1, max_size=8), st.integers(1, 9))
def test_shares_get_equal_work_and_a_groups_shards_in_proportion(sizes, count):
    total = sum(sizes)
    work = collections.Counter()
    for start, size in zip(itertools.accumulate([0, *sizes]), sizes, strict=False):
        portions = store_writer.portions(start, size, total, count)
        work.update(portions)
        taken = collections.Counter(itertools.islice(store_writer.turns(portions), 50))
        for share, portion in portions.items():
            assert taken[share] == pytest.approx(50 * portion / (size * count), abs=1.5)
    assert work == dict.fromkeys(range(count), total)
