import json

import numpy as np
import pytest
import support
from support import TOKENIZER, open_streams

from bertjax.data.corpus import blocks, store, store_writer
from bertjax.data.corpus import sources as corpus
from bertjax.data.corpus.shards import ShardFolder
from bertjax.data.corpus.store_writer import Share
from bertjax.errors import UserError
from bertjax.system.files import path
from bertjax.system.runtime import tensorflow
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece

DOCUMENTS = support.documents(40)
SENTENCE, DOCUMENT = 65534, 65535
EXPECTED = [
    token
    for sentences in DOCUMENTS
    for index, sentence in enumerate(sentences)
    for token in (SENTENCE if index else DOCUMENT, *TOKENIZER.encode(sentence).ids)
]


def contents(stream):
    return stream.read(0, len(stream)).tolist()


@pytest.fixture
def text(tmp_path, monkeypatch):
    """One file that makes several shards."""
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(store_writer, "JOBS_PER_SHARD", 2)
    (tmp_path / "a.txt").write_text(support.as_lines(DOCUMENTS))
    return tmp_path / "a.txt"


def test_the_store_holds_every_token_with_its_boundaries(text, tmp_path):
    (stream,) = open_streams(text, tmp_path / "store")
    assert len(stream.shards) > 3
    assert contents(stream) == EXPECTED
    assert stream.read(700, 1900).tolist() == EXPECTED[700:1900]


def test_long_sentences_are_cut_and_lines_without_tokens_vanish(tmp_path):
    (tmp_path / "a.txt").write_text("\u200b\n" + "ban " * 600 + "\n\n\u200b\n\n\u200b\nbel\n")
    ban, bel = TOKENIZER.ids["ban"], TOKENIZER.ids["bel"]
    expected = [DOCUMENT, *[ban] * 256, SENTENCE, *[ban] * 256, SENTENCE, *[ban] * 88, DOCUMENT, bel]
    assert contents(open_streams(tmp_path / "a.txt", tmp_path / "store")[0]) == expected


def test_an_interrupted_prepare_continues_where_it_stopped(text, tmp_path, monkeypatch):
    written, write = [], ShardFolder.write_shard

    def write_some(folder, group, shard, *rest):
        written.append((group, shard))
        if len(written) == 3:
            raise KeyboardInterrupt
        write(folder, group, shard, *rest)

    monkeypatch.setattr(ShardFolder, "write_shard", write_some)
    with pytest.raises(KeyboardInterrupt):
        open_streams(text, tmp_path / "store")
    assert not list(tmp_path.glob("store/*/manifest.json"))
    assert contents(open_streams(text, tmp_path / "store")[0]) == EXPECTED
    assert written[3] == written[2] and len(set(written)) == len(written) - 1


def test_each_host_tokenises_only_its_share(text, tmp_path):
    (source,) = corpus.open_sources(str(text), corpus.Reading())
    shares = []
    for host in range(2):
        folder = ShardFolder(path(tmp_path / str(host)))
        store_writer.write_shards(folder, store_writer.groups_of(source.items), TOKENIZER, Share(host, 2))
        shares.append(list((tmp_path / str(host)).glob("*.tokens")))
    assert abs(len(shares[0]) - len(shares[1])) <= 1
    in_order = sorted(shares[0] + shares[1], key=lambda file: file.name)
    assert np.concatenate([np.fromfile(file, "<u2") for file in in_order]).tolist() == EXPECTED


def test_a_truncated_shard_is_named_and_then_rebuilt(text, tmp_path):
    shard = open_streams(text, tmp_path / "store")[0].shards[1].file
    shard.write_bytes(shard.read_bytes()[:-10])
    with pytest.raises(UserError, match=f"{shard.name} is missing, truncated or damaged"):
        open_streams(text, tmp_path / "store")
    assert contents(open_streams(text, tmp_path / "store")[0]) == EXPECTED


def test_a_store_from_another_vocabulary_or_corpus_is_never_used(text, tmp_path):
    open_streams(text, tmp_path / "store")
    other = WordPiece([*support.PIECES[:9], *reversed(support.WORDS)], Normalizer())
    assert contents(open_streams(text, tmp_path / "store", other)[0]) != EXPECTED
    text.write_text(text.read_text().replace("ban", "bel"))
    assert contents(open_streams(text, tmp_path / "store")[0]) != EXPECTED


def test_a_store_from_a_later_release_is_refused(text, tmp_path):
    manifest = open_streams(text, tmp_path / "store")[0].manifest | {"format_version": store.FORMAT_VERSION + 1}
    next(tmp_path.glob("store/*/manifest.json")).write_text(json.dumps(manifest))
    with pytest.raises(UserError, match="Upgrade bertjax"):
        open_streams(text, tmp_path / "store")


def test_an_error_late_in_a_file_reaches_the_user(text, tmp_path):
    text.write_bytes(text.read_bytes() * 8 + b"caf\xe9\n")
    with pytest.raises(UserError, match="is not utf-8 text"):
        open_streams(text, tmp_path / "store", layout="sentences")


def test_a_tfds_data_set_gives_the_same_store(tmp_path):
    tensorflow()
    import tensorflow_datasets as tfds

    class Stories(tfds.core.GeneratorBasedBuilder, skip_registration=True):
        VERSION = tfds.core.Version("1.0.0")

        def _info(self):
            features = tfds.features.FeaturesDict({"text": tfds.features.Text(), "title": tfds.features.Text()})
            return tfds.core.DatasetInfo(builder=self, features=features, disable_shuffling=True)

        def _split_generators(self, manager):
            return {"train": self._generate_examples()}

        def _generate_examples(self):
            yield from enumerate({"text": " ".join(sentences), "title": "x"} for sentences in DOCUMENTS)

    Stories(data_dir=tmp_path).download_and_prepare(
        download_config=tfds.download.DownloadConfig(try_download_gcs=False)
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "_TFDS_SLICE_BYTES", 4000)
        assert contents(open_streams(f"tfds:stories@{tmp_path}", tmp_path / "store")[0]) == EXPECTED
    with pytest.raises(UserError, match="Set data.text_key to one of: t"):
        open_streams(f"tfds:stories@{tmp_path}", tmp_path / "store", text_key="body")
    with pytest.raises(UserError, match="tfds:no_such_set.* cannot be opened"):
        open_streams(f"tfds:no_such_set@{tmp_path}", tmp_path / "store")
