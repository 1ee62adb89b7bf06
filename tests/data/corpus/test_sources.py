import os

import support

from bertjax.data.corpus import sources as corpus

CLEAN = support.as_lines(support.documents(30))


def test_fingerprints_follow_content_and_not_place_or_time(tmp_path):
    def fingerprint(name, text):
        (tmp_path / name).write_text(text)
        os.utime(tmp_path / name, (len(name), len(name)))
        return corpus.open_sources(str(tmp_path / name), corpus.Reading())[0].fingerprint({})

    assert (
        fingerprint("a.txt", CLEAN)
        == fingerprint("moved.txt", CLEAN)
        != fingerprint("a.txt", CLEAN.replace("an", "el"))
    )


def test_the_sample_is_bounded_and_comes_from_every_file(tmp_path, monkeypatch):
    monkeypatch.setattr(corpus, "SAMPLE_CHARACTERS", 400_000)
    for word in ("Aa", "Bb", "Cc"):
        (tmp_path / word).write_text(f"{word} and so on.\n" * 50_000)
    sample = list(corpus.sample_text(str(tmp_path)))
    assert sum(map(len, sample)) <= 400_000
    assert {sentence[:2] for sentence in sample[:-1]} == {"Aa", "Bb", "Cc"}
