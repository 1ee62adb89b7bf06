import shutil

import pytest
import support
from support.fake_bucket import URL

from bertjax.data.corpus import sources


def found(corpus):
    (source,) = sources.open_sources(str(corpus), sources.Reading())
    return [item.path.name for item in source.items]


@pytest.mark.parametrize("corpus", [".", "*", "**/*.txt", "**"])
def test_a_corpus_never_includes_a_workdir_or_a_store(nano_finished, tmp_path, monkeypatch, corpus):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(support.as_lines(support.documents()))
    prepare = [f"--config={support.NANO}", "--config.data.vocab_size=60", f"--config.data.corpus={corpus}"]
    assert support.run_prepare(*prepare, "--config.data.store=tokens") == 0
    shutil.copytree(
        nano_finished, "runs/unmarked", ignore=shutil.ignore_patterns(".*")
    )  # As the first release left it.
    assert found(corpus) == ["text.txt"]


def test_a_workdir_that_is_the_corpus_is_refused_before_it_is_written_to(nano, tmp_path, capsys):
    (tmp_path / "text.txt").write_text("Ban del.")
    assert support.run_train(*nano, f"--config.data.corpus={tmp_path}", "--workdir", tmp_path) == 1
    assert "the corpus's own folder" in capsys.readouterr().err and len(list(tmp_path.iterdir())) == 1


@pytest.mark.parametrize("pattern", ["**/*.txt", "a/**", "*/*.txt", "**/c/*.txt", "a"])
def test_a_pattern_means_the_same_in_a_bucket(bucket, pattern):
    for name in ("top.txt", "a/1.txt", "a/c/2.txt", "a/c/3.md", "b/4.txt", "b/.5.txt", "b/run/.bertjax", "b/run/6.txt"):
        (bucket.root / name).parent.mkdir(parents=True, exist_ok=True)
        (bucket.root / name).write_text("Ban del.")
    assert found(f"{URL}/{pattern}") == found(bucket.root / pattern)
