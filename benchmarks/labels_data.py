"""The data sets of labels.py, each drawn from the public data into a folder of splits."""

import csv
import gzip
import pathlib
import random
import shutil
from collections.abc import Sequence

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
Rows = list[Sequence[str]]


def read_rows(file: pathlib.Path, header: bool = True) -> Rows:
    dialect = {"delimiter": "\t", "quoting": csv.QUOTE_NONE} if file.suffix == ".tsv" else {}
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.reader(lines, **dialect))[header:]


def write(name: str, data: pathlib.Path, folder: pathlib.Path, draw: int) -> None:
    """Writes a training set and a test set. Only NCBI and WNUT come with a dev set."""
    folder.mkdir(parents=True, exist_ok=True)
    generator = random.Random(draw)
    kind, _, size = name.partition("-")
    if kind == "banking":
        _banking(data / "banking77", folder, size, generator)
    elif kind == "sst2":
        _sst2(data / "glue/SST-2", folder, size, generator)
    elif kind == "ncbi":
        for file in (data / "ncbi-disease").glob("*.jsonl.gz"):
            (folder / file.stem).write_bytes(gzip.decompress(file.read_bytes()))
    elif kind == "wnut":
        originals = {"train": "wnut17train.conll", "dev": "emerging.dev.conll", "test": "emerging.test.annotated"}
        for split, original in originals.items():
            shutil.copyfile(data / "wnut17" / original, folder / f"{split}.conll")
    else:
        source, columns = _TABLES[kind]
        for split, original in (("train", "train.tsv"), ("test", "dev.tsv")):
            rows = read_rows(data / source / original, header=kind != "codah")
            _save(folder / f"{split}.csv", [[row[place] for place in columns.values()] for row in rows], list(columns))


_TABLES = {
    "mrpc": ("glue/MRPC", {"text": 3, "text_pair": 4, "label": 0}),
    "stsb": ("glue/STS-B", {"text": 7, "text_pair": 8, "label": 9}),
    "codah": ("codah", {"text": 1, "ending0": 2, "ending1": 3, "ending2": 4, "ending3": 5, "label": 6}),
}


def _banking(source: pathlib.Path, folder: pathlib.Path, size: str, generator: random.Random) -> None:
    rows = read_rows(source / "train.csv")
    classes = sorted({label for _, label in rows})
    train = rows
    if size == "noisy":
        changed = set(generator.sample(range(len(rows)), len(rows) // 20))
        train = [
            [text, generator.choice([other for other in classes if other != label]) if index in changed else label]
            for index, (text, label) in enumerate(rows)
        ]
    elif size != "all":
        by_class = ([row for row in rows if row[1] == label] for label in classes)
        train = [row for own in by_class for row in generator.sample(own, int(size))]
        _save(folder / "unlabelled.csv", [row[:1] for row in rows if row not in train], ["text"])
    _save(folder / "train.csv", train)
    _save(folder / "test.csv", read_rows(source / "test.csv"))


def _sst2(source: pathlib.Path, folder: pathlib.Path, size: str, generator: random.Random) -> None:
    rows, test = read_rows(source / "train.tsv"), read_rows(source / "dev.tsv")
    if size == "rare":
        negative, positive = ([row for row in rows if row[1] == label] for label in "01")
        train = generator.sample(negative, 3800) + generator.sample(positive, 200)
        generator.shuffle(train)
        test += [row for row in test if row[1] == "0"] * 19  # 5% positives too, without giving up any of them.
    else:
        train = generator.sample(rows, int(size))
    _save(folder / "train.csv", train)
    _save(folder / "test.csv", test)


def _save(file: pathlib.Path, rows: Rows, header: Sequence[str] = ("text", "label")) -> None:
    with file.open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream).writerows([header, *rows])
