"""Corpora in the forms in which they are published."""

import json
import lzma

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest
import support
from support import read_documents

from bertjax.errors import UserError

DOCUMENTS = support.documents(30)
JOINED = [" ".join(sentences) for sentences in DOCUMENTS]
IN_PARAGRAPHS = ["\n".join([" ".join(sentences[:3]), " ".join(sentences[3:])]) for sentences in DOCUMENTS]


def zstd(text):
    return pyarrow.compress(text.encode(), "zstd", asbytes=True)


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


def cc100(folder):
    (folder / "sw.txt.xz").write_bytes(lzma.compress("\n\n".join(IN_PARAGRAPHS).encode()))


def oscar(folder):
    records = [{"content": text, "warc_headers": {"warc-type": "conversion"}, "metadata": {}} for text in IN_PARAGRAPHS]
    (folder / "sw_meta_part_1.jsonl.zst").write_bytes(zstd(json_lines(records[:20])))
    (folder / "sw_meta_part_2.jsonl.zst").write_bytes(zstd(json_lines(records[20:])))
    (folder / "checksum.sha256").write_text("0a1b  sw_meta_part_1.jsonl.zst\n")


def fineweb(folder):
    table = pyarrow.table({"id": list(map(str, range(30))), "text": IN_PARAGRAPHS, "token_count": range(30)})
    (folder / "data/CC-MAIN-2024-10").mkdir(parents=True)
    pyarrow.parquet.write_table(table, folder / "data/CC-MAIN-2024-10/000_00000.parquet", row_group_size=7)
    (folder / "README.md").write_text("# A data set\n")


def zstd_in_several_frames(folder):
    (folder / "a.txt.ZST").write_bytes(b"".join(zstd(support.as_lines([one]) + "\n") for one in DOCUMENTS))


def feather(folder):
    pyarrow.feather.write_feather(pyarrow.table({"Text": JOINED}), folder / "a.feather", chunksize=8)


def saved_dataset_dict(folder):
    datasets = pytest.importorskip("datasets")
    splits = {"test": {"text": ["Ban."]}, "train": {"text": JOINED}}
    saved = datasets.DatasetDict({name: datasets.Dataset.from_dict(split) for name, split in splits.items()})
    saved.save_to_disk(folder, num_shards={"test": 1, "train": 3})


@pytest.mark.parametrize("write", [cc100, oscar, fineweb, zstd_in_several_frames, feather, saved_dataset_dict])
def test_each_is_read_with_no_flag(tmp_path, write):
    write(tmp_path)
    assert read_documents(tmp_path) == DOCUMENTS


@pytest.mark.parametrize("name", ["wiki.train.raw", "train.parquet"])
def test_wikitext_has_a_document_for_each_article(tmp_path, name):
    lines = []
    for number, text in enumerate(JOINED):
        for heading in (f" = Village {number} = ", " = = History = = ", " = = = Early years = = = "):
            lines += [" ", heading, " ", f" {text} "]
    if name.endswith("raw"):
        (tmp_path / name).write_text("\n".join(lines) + "\n")
    else:  # As on the Hub: a line a row.
        pyarrow.parquet.write_table(
            pyarrow.table({"text": [f"{line}\n" if line.strip() else "" for line in lines]}), tmp_path / name
        )
    assert [first for first, *_ in read_documents(tmp_path)] == [f"= Village {number} =" for number in range(30)]


def test_paragraphs_are_split_even_after_many_lines_of_one_sentence(tmp_path):
    long_documents = [sum(DOCUMENTS[start : start + 2], []) for start in range(0, 30, 2)]
    paragraphs = "\n\n".join(map(" ".join, long_documents))
    (tmp_path / "a.txt").write_text(support.as_lines(DOCUMENTS * 8) + "\n" + paragraphs)
    assert read_documents(tmp_path) == DOCUMENTS * 8 + long_documents


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.zst", zstd(support.as_lines(DOCUMENTS))[:-200], "a.zst cannot be read; it may be truncated"),
        ("a.xz", lzma.compress(support.as_lines(DOCUMENTS).encode())[:-200], "a.xz cannot be read; it may be trunc"),
        ("a.arrow", b"ARROW1 and no more", "a.arrow is not a readable Arrow file"),
        ("a.parquet.zst", zstd("PAR1"), "a table inside a compressed file"),
        ("dataset_dict.json", b'{"splits": ["dev", "test"]}', "has no train split, only dev, test"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_download_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read_documents(tmp_path)
