import bz2
import csv
import gzip
import json
import textwrap

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
import support
from support import read_documents as read

from bertjax.errors import UserError
from bertjax.system import files

DOCUMENTS = support.documents(30)
CLEAN = support.as_lines(DOCUMENTS)
JOINED = [" ".join(sentences) for sentences in DOCUMENTS]
JSONL = "".join(json.dumps({"id": 1, "text": text}) + "\n" for text in JOINED)
VARIANTS = {
    "clean.txt": CLEAN.encode(),
    "crlf.txt": CLEAN.replace("\n", "\r\n").encode(),
    "cr.txt": CLEAN.replace("\n", "\r").encode(),
    "bom.txt": CLEAN.encode("utf-8-sig"),
    "no final newline.txt": CLEAN.rstrip().encode(),
    "blank runs, spaces.txt": ("\n \n" + CLEAN.replace("\n\n", "\n \t\n\n\u00a0\n") + "\n\n").encode(),
    "wrapped.txt": "\n\n".join(textwrap.fill(text, 70) for text in JOINED).encode(),
    "one line each.txt": "\n".join(JOINED).encode(),
    "one line and a blank.txt": "\n\n".join(JOINED).encode(),
    "tëxt [1].TXT.GZ": gzip.compress(CLEAN.encode()),
    "text.bz2": bz2.compress(CLEAN.encode()),
    "wiki_00": "".join(f'<doc id="1" title="x">\n{text}\n\n</doc>\n' for text in JOINED).encode(),
    "text.jsonl": JSONL.encode(),
    "wiki_01": ("\ufeff" + JSONL.replace('"text"', '"Text"').replace("\n", "\r\n\r\n")).encode(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_ordinary_variation_changes_nothing(tmp_path, name):
    (tmp_path / name).write_bytes(VARIANTS[name])
    assert read(tmp_path / name) == DOCUMENTS


def test_parquet_is_read_a_document_a_row(tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": [*JOINED, None]}), tmp_path / "a.parquet")
    assert read(tmp_path) == DOCUMENTS


def test_a_hard_wrapped_book_is_one_document(tmp_path):
    sentences = sum(DOCUMENTS, [])
    paragraphs = [" ".join(sentences[start : start + 3]) for start in range(0, len(sentences), 3)]
    (tmp_path / "book.txt").write_text("\n\n".join(textwrap.fill(text, 40) for text in paragraphs))
    assert read(tmp_path) == [sentences]


def test_folders_globs_and_lists_skip_hidden_and_empty_files(tmp_path):
    (tmp_path / "a/.git").mkdir(parents=True)
    for name, content in {"a/1.txt": DOCUMENTS[:9], "a/2.txt": DOCUMENTS[9:20], "b.txt": DOCUMENTS[20:]}.items():
        (tmp_path / name).write_text(support.as_lines(content))
    for name, content in {"a/.DS_Store": b"\xff\x00", "a/.git/x": b"Ban.", "a/0.txt": b"", "a/3.txt": b" \n"}.items():
        (tmp_path / name).write_bytes(content)
    for name in (tmp_path, f"{tmp_path}/a, {tmp_path}/b.txt", f"{tmp_path}/**/*.txt"):
        assert read(name) == DOCUMENTS


@pytest.mark.parametrize("encoding, line", [("latin-1", 3), ("utf-16", 1), ("utf-16-le", 1)])
def test_other_encodings_are_refused_by_line_and_read_with_the_key(tmp_path, encoding, line):
    (tmp_path / "a.txt").write_text("One.\nTwo.\nCafé.\n", encoding)
    with pytest.raises(UserError, match=rf"a.txt, line {line}, .*is not utf-8.*data.encoding"):
        read(tmp_path)
    assert read(tmp_path, encoding=encoding) == [["One.", "Two.", "Café."]]


@pytest.mark.parametrize(
    "name, content, cause",
    [
        ("a.gz", gzip.compress(CLEAN.encode())[:-200], "a.gz cannot be read; it may be truncated"),
        ("a.bz2", bz2.compress(CLEAN.encode())[:-200], "a.bz2 cannot be read; it may be truncated"),
        ("a.parquet", b"PAR1 and no more", "a.parquet is not a readable Parquet file"),
        ("a.jsonl", b'{"text": "A."}\n{"text": "B', "a.jsonl, line 2, is not valid JSON"),
        ("a.json", b'[\n{"text": "A."}\n]', "a.json, line 1, .*no list around them"),
        ("a.jsonl", b'{"body": "A."}', 'line 1, has no field "text". Set data.text_key to one of: body'),
        ("a.jsonl", b'{"text": ["A."]}', "line 1, has a list"),
        ("a.jsonl", b'{"text": ' + b"[" * 100_000, "nested deeper than the limit of 100"),
        ("a.csv", b"id,review\n1,A.", "has no column called .text.*data.text_key"),
        ("a.html", b"<p>A.</p>", "markup would be taken for text"),
        ("a.tar.gz", gzip.compress(b"x"), "is an archive"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_named(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(UserError, match=cause):
        read(tmp_path)


def test_a_line_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_LINE_CHARACTERS", 100)
    (tmp_path / "a.txt").write_text("Short.\n" + "long " * 50)
    with pytest.raises(UserError, match="line 2, is over the limit of 100"):
        read(tmp_path)


@pytest.mark.parametrize(
    "name, documents, words",
    [
        ("wikipedia/wiki_00", 37, 159_932),
        pytest.param("wikipedia", 3041, 8_147_096, marks=pytest.mark.slow),
        ("books/ABronte_Agnes.txt", 1, 67_755),
        ("books/Austen_Pride.txt", 1, 121_472),
        ("books/Dickens_Hard.txt", 1, 104_189),
        *((f"multilingual/{language}.txt", 48, None) for language in ("hi", "ru", "tr", "zh")),
        ("multilingual/ja.txt", 397, None),
        ("multilingual/emoji.txt", 107, None),
    ],
)
def test_public_corpora_have_their_published_counts(shared, name, documents, words):
    found = read(shared / "data" / name)
    assert len(found) == documents
    assert words in (None, sum(len(sentence.split()) for document in found for sentence in document))
    if name.endswith("ja.txt"):
        assert sum(map(len, found)) == 1000


@pytest.mark.parametrize("delimiter", [",", ";", "\t", "workbook"])
@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_a_spreadsheet_is_a_corpus_with_a_document_a_row(tmp_path, delimiter, ending):
    rows = [["Exported reviews"], [], ["id", "Text"], [1, 'One, "two". Three.'], [2, f"Four.{ending}Five."]]
    file = tmp_path / {"workbook": "a.xlsx", "\t": "a.tsv"}.get(delimiter, "a.csv")
    if delimiter == "workbook":
        workbook = openpyxl.Workbook()
        for row in rows:
            workbook.active.append(row)
        workbook.save(file)
    else:
        with file.open("w", newline="", encoding="utf-8-sig") as stream:
            csv.writer(stream, delimiter=delimiter, lineterminator=ending).writerows(rows)
    (tmp_path / "README.md").write_text("About the reviews.")
    assert support.read_documents(tmp_path) == [['One, "two".', "Three."], ["Four.", "Five."]]
