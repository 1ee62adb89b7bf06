"""Embedders that learn from documents alone, through the real commands, scored on real queries that they never saw.

    python benchmarks/adapting.py --data DATA --folder DIR [--sets SET ...] [--runs RUN ...] [--config.KEY=VALUE ...]

The defaults were chosen on `squad` and `banking`. The other sets are only for reporting.
A run that is in DIR already is not trained again.
"""

import argparse
import csv
import gzip
import json
import pathlib
import random
from collections.abc import Iterable

from search import MINI, ROOT, TINY, execute

MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
RUNS = {
    "tiny": {"init": TINY},
    "tiny-taught": {"init": TINY, "teacher": MINI},
    "tiny-reranker": {"init": TINY, "teacher": "cross-encoder/ms-marco-TinyBERT-L2-v2"},
    "minilm": {"init": MINI},
    "multilingual": {"init": MULTILINGUAL},
}
SETS = ("cranfield", "xquad-en", "xquad-zh", "squad", "banking")
_QUERIES = 1500
_BANKING_TEXTS = 4000

Judged = list[tuple[str, list[int]]]  # Each query, with the numbers of the documents that answer it.


def from_squad(articles: Iterable[dict], without: Iterable[str] = ()) -> tuple[list[str], Judged]:
    left_out = set(without)
    paragraphs = [each for article in articles for each in article["paragraphs"] if each["context"] not in left_out]
    judged = [(asked["question"], [number]) for number, each in enumerate(paragraphs) for asked in each["qas"]]
    return [each["context"] for each in paragraphs], judged


def read(name: str, data: pathlib.Path) -> tuple[list[str], Judged]:
    def xquad(language: str) -> tuple[list[str], Judged]:
        return from_squad(json.loads((data / f"xquad/xquad.{language}.json").read_text())["data"])

    if name.startswith("xquad"):
        return xquad(name.removeprefix("xquad-"))
    if name == "squad":
        return from_squad(
            json.loads(gzip.decompress((data / "squad/dev-v1.1.json.gz").read_bytes()))["data"], xquad("en")[0]
        )
    # A customer's message must find others with its intent, which is a search by subject.
    train, test = (list(csv.reader((data / f"banking77/{split}.csv").open()))[1:] for split in ("train", "test"))
    train = random.Random(0).sample(train, _BANKING_TEXTS)
    judged = [(text, [number for number, (_, other) in enumerate(train) if other == intent]) for text, intent in test]
    return [text for text, _ in train], judged


def beir_folder(name: str, data: pathlib.Path, folder: pathlib.Path) -> pathlib.Path:
    if name == "cranfield":
        return data / name
    if not (folder / "qrels/test.tsv").exists():
        documents, judged = read(name, data)
        judged = random.Random(0).sample(judged, min(len(judged), _QUERIES))
        (folder / "qrels").mkdir(parents=True, exist_ok=True)
        for stem, texts in (("corpus", documents), ("queries", [query for query, _ in judged])):
            lines = (json.dumps({"_id": number, "text": text}) + "\n" for number, text in enumerate(texts))
            (folder / f"{stem}.jsonl").write_text("".join(lines))
        grades = (f"{query}\t{number}\t1\n" for query, (_, numbers) in enumerate(judged) for number in numbers)
        (folder / "qrels/test.tsv").write_text("query-id\tcorpus-id\tscore\n" + "".join(grades))
    return folder


def score(model: object, collection: pathlib.Path, *flags: str) -> str:
    command = ("-m", "bertjax", "evaluate", "--model", model, "--data", collection, "--baseline", "none", *flags)
    found = json.loads(execute(*command).output)
    low, high = found["intervals"]["ndcg_at_10"]
    return f"{100 * found['ndcg_at_10']:.1f} ({100 * low:.1f} to {100 * high:.1f})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=pathlib.Path, required=True)
    parser.add_argument("--folder", type=pathlib.Path, required=True)
    parser.add_argument("--sets", nargs="+", choices=SETS, default=["cranfield"])
    parser.add_argument("--runs", nargs="+", choices=RUNS, default=["tiny", "tiny-taught", "minilm"])
    flags, overrides = parser.parse_known_args()
    print("| Data | Run | As released | Adapted | Adapted, with BM25 | Minutes |\n|---|---|---|---|---|---|")
    for name in flags.sets:
        collection = beir_folder(name, flags.data, flags.folder / name)
        for run in flags.runs:
            workdir = flags.folder / "-".join([name, run, *overrides]).replace("/", "_")
            keys = {"data.path": collection / "corpus.jsonl", **RUNS[run]}
            trained = execute(
                *("-m", "bertjax", "finetune", "--config", ROOT / "configs/finetune/embed.py", "--workdir", workdir),
                *(f"--config.{key}={value}" for key, value in keys.items()),
                *overrides,
            )
            scores = (
                score(RUNS[run]["init"], collection),
                score(workdir, collection),
                score(workdir, collection, "--joined"),
            )
            print("|", " | ".join([name, run, *scores, f"{trained.seconds / 60:.1f}"]), "|", flush=True)


if __name__ == "__main__":
    main()
