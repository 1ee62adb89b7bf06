import itertools
import json

import pytest
import support
from support import TOKENIZER
from support.toy_tokenizer import TOY

from bertjax.data.corpus import blocks, shards, store_writer, tokenize
from bertjax.errors import Retry


@pytest.mark.parametrize("error", [OSError("Failure of the bucket."), Retry("Failure of a host.")], ids=repr)
@pytest.mark.parametrize("tokenizer", [TOKENIZER, TOY], ids=["wordpiece", "toy"])
def test_a_failure_to_read_comes_out_as_itself_and_leaves_no_short_shard(
    tmp_path, monkeypatch, capfd, error, tokenizer
):
    def fail_after_some(*arguments):
        yield from itertools.islice(of_file(*arguments), 3)
        raise error

    of_file = blocks.of_file
    monkeypatch.setattr(blocks, "of_file", fail_after_some)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 50)
    with pytest.raises(type(error)) as caught:
        support.open_parts(tmp_path, "Ban bel.\n" * 100, tokenizer=tokenizer)
    assert caught.value is error
    assert "Failure" not in capfd.readouterr().err
    assert not list(tmp_path.glob("store/tokens-*/*"))


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt"])
def test_a_document_is_stored_as_if_it_had_been_encoded_whole(tmp_path, monkeypatch, name):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 500)  # So that blocks and shards end inside documents.
    monkeypatch.setattr(store_writer, "JOBS_PER_SHARD", 2)
    texts = [" ".join(sentences) for sentences in support.documents(20)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text + "\ud83d"}) + "\n" for text in texts))
    (tmp_path / "a.txt").write_text(support.as_lines(support.documents(20)))
    (tokens,) = support.open_streams(tmp_path / name, tmp_path / "store", TOY)
    sentence_marker, document_marker = shards.markers(tokens.dtype)
    stored = [value for value in tokens.read(0, len(tokens)).tolist() if value != sentence_marker]
    assert stored == [value for text in texts for value in (document_marker, *TOY.encode(text).ids)]
    assert sum(shard["words"] for shard in tokens.manifest["shards"]) == len(" ".join(texts).split())


@pytest.mark.parametrize("texts", [[*sum(support.documents(3), []), "\u200b", "Bán xyz\ud83d bel."], []])
def test_wordpieces_fast_way_agrees_with_the_plain_one(texts):
    sentences = [tokenize.EncodedSentence(text, index % 4 == 0) for index, text in enumerate(texts)]
    fast = tokenize.sentence_encoder(TOKENIZER)(sentences)
    plain = tokenize.encode_one_by_one(sentences, TOKENIZER)
    assert (fast.ids.tolist(), fast.lengths.tolist()) == (plain.ids.tolist(), plain.lengths.tolist())


def test_words_that_lose_accents_are_counted(tmp_path):
    (tmp_path / "a.txt").write_text("Bán del bel.")
    (tokens,) = support.open_streams(tmp_path / "a.txt", tmp_path / "store")
    assert [shard["stripped_words"] for shard in tokens.manifest["shards"]] == [1]
