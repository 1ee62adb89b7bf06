import json

import pytest
import support
from support import TOKENIZER
from support.toy_tokenizer import TOY

from bertjax.data.corpus import encoding, layouts, shard_format, tokenizing
from bertjax.errors import Retry


@pytest.mark.parametrize("error", [OSError("Failure of the bucket."), Retry("Failure of a host.")], ids=repr)
@pytest.mark.parametrize("tokenizer", [TOKENIZER, TOY], ids=["wordpiece", "toy"])
def test_a_failure_to_read_comes_out_as_itself_and_leaves_no_short_shard(
    tmp_path, monkeypatch, capfd, error, tokenizer
):
    def read(*_):
        yield from support.documents(1)[0]
        raise error

    monkeypatch.setattr(layouts, "read", read)
    monkeypatch.setattr(tokenizing, "BLOCK_CHARACTERS", 50)
    with pytest.raises(type(error)) as caught:
        support.open_parts(tmp_path, "Ban bel.\n", tokenizer=tokenizer)
    assert caught.value is error
    assert "Failure" not in capfd.readouterr().err
    assert not list(tmp_path.glob("store/tokens-*/*"))


def test_a_document_is_stored_as_if_it_had_been_encoded_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizing, "BLOCK_CHARACTERS", 500)  # So that blocks and shards end inside documents.
    monkeypatch.setattr(tokenizing, "BLOCKS_PER_SHARD", 2)
    texts = [" ".join(sentences) for sentences in support.documents(20)]
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text + "\ud83d"}) + "\n" for text in texts))
    (tokens,) = support.open_streams(tmp_path / "a.jsonl", tmp_path / "store", TOY)
    sentence_marker, document_marker = shard_format.markers(tokens.dtype)
    stored = [value for value in tokens.read(0, len(tokens)).tolist() if value != sentence_marker]
    assert stored == [value for text in texts for value in (document_marker, *TOY.encode(text).ids)]
    assert sum(shard["words"] for shard in tokens.manifest["shards"]) == len(" ".join(texts).split())


def test_wordpieces_fast_way_agrees_with_the_plain_one():
    sentences = [*sum(support.documents(3), []), "\u200b", "Bán xyz\ud83d bel."]
    blocks = [encoding.Block(0, sentences, [index % 4 == 0 for index in range(len(sentences))]), encoding.Block(0)]
    fast = list(encoding.block_encoder(TOKENIZER)(iter(blocks), 2))
    for block, found in zip(blocks, fast, strict=True):
        plain = encoding.encode_block(block, TOKENIZER)
        assert (found.ids.tolist(), found.lengths.tolist()) == (plain.ids.tolist(), plain.lengths.tolist())
    assert [found.stripped_words for found in fast] == [1, 0]
