"""Makes a German model in four ways at equal time, beside multilingual BERT; and trains on a crawl and on its cleaning.

    taskset -c 0 python benchmarks/new_language.py --data DATA --output runs/german [MODEL ...]

transplant, random-rows   BERT-Tiny after `vocab --replace`, and with random rows for the pieces that it lacked
english                   BERT-Tiny with its own vocabulary, at the transplant's optimizer and rate
scratch                   configs/laptop.py
dirty, cleaned            the transplant at equal steps, on novels with a crawl's faults, before and after `clean`

A name ends in the minutes that its steps were counted for, on one core with bfloat16 units. Each prints what it took.
"""

import argparse
import json
import logging
import os
import pathlib
import random
import subprocess
import sys
from typing import Any

import new_rows
from cleaning import near_copy, read, write

from bertjax import evaluating
from bertjax.evaluating.request import EvaluationRequest

MULTILINGUAL_BERT = "google-bert/bert-base-multilingual-cased"
CHARACTERS = 30_000  # Of unseen.txt. More would take multilingual BERT too long on a CPU.
ROWS = {"batch_size": 32, "phases.1.batch_scale": 0.25, "data.eval_rows": 256, "eval_every": 2000}
AS_THE_TRANSPLANT = {"optimizer.name": "muon", "optimizer.beta2": 0.98, "learning_rate": 3e-3}
AS_THE_TRANSPLANT |= {"model.hidden_dropout_prob": 0.0, "model.attention_probs_dropout_prob": 0.0}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {  # The start, and the keys.
    "transplant-6": ("similar", ROWS | {"steps": 1800}),
    "random-rows-6": ("random", ROWS | {"steps": 1800}),
    "english-6": (new_rows.BERT_TINY, ROWS | AS_THE_TRANSPLANT | {"steps": 1200}),
    "scratch-6": ("", {"steps": 500, "data.eval_rows": 256}),
    "transplant-30": ("similar", ROWS | {"steps": 13_000}),
    "scratch-30": ("", {"steps": 3300, "data.eval_rows": 256}),
    "dirty": ("similar", ROWS | {"steps": 800}),
    "cleaned": ("similar", ROWS | {"steps": 800}),
}


def command(*arguments: object) -> None:
    environment = {name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"}
    done = subprocess.run([sys.executable, "-m", "bertjax", *map(str, arguments)], capture_output=True, env=environment)
    if done.returncode:
        sys.exit(done.stderr.decode())


def write_crawl(data: pathlib.Path, folder: pathlib.Path) -> None:
    """Writes the novels as pages under a site's menus, with 30 pages copied 100 times each, and English ones."""
    generator = random.Random(0)
    chapters = [chapter.split("\n") for chapter in read(data / "german/novels")]
    pages = ["\n".join(lines[start : start + 10]) for lines in chapters for start in range(0, len(lines), 10)]
    popular = generator.sample(pages, 30)
    pages += popular * 70 + [near_copy(page, generator) for page in popular * 30]
    pages += [text[:4000] for text in read(data / "wikipedia")[:1500]]
    generator.shuffle(pages)
    menus = "Startseite\nBücher und Autoren\nAnmelden\nDiese Seite verwendet Cookies, um Ihren Besuch zu verbessern."
    write(folder, [f"{menus}\n{page}\nAlle Rechte vorbehalten. Impressum und Datenschutz." for page in pages])


def corpus_for(name: str, flags: argparse.Namespace) -> pathlib.Path:
    crawl, cleaned = flags.output / "crawl", flags.output / "crawl-cleaned"
    if name not in ("dirty", "cleaned"):
        return flags.data / "german/novels"
    if not crawl.exists():
        write_crawl(flags.data, crawl)
    if name == "cleaned":
        command("clean", "--corpus", crawl, "--output", cleaned, "--language", "de")
    return cleaned if name == "cleaned" else crawl


def train(name: str, flags: argparse.Namespace) -> dict[str, Any]:
    """Returns what the run took, from raw text and with nothing compiled before."""
    (start, keys), workdir = MODELS[name], flags.output / name
    note = workdir.with_suffix(".json")
    if not note.exists():
        keys = keys | {"data.corpus": corpus_for(name, flags), "precision": flags.precision}
        if start:
            keys["init"] = flags.output / start if start in new_rows.STARTS else start
        before = sum(os.times()[2:4])
        config = f"--config=configs/{'continue' if start else 'laptop'}.py"
        command("train", config, f"--workdir={workdir}", *(f"--config.{key}={value}" for key, value in keys.items()))
        note.write_text(json.dumps({"steps": keys["steps"], "CPU-minutes": (sum(os.times()[2:4]) - before) / 60}))
    return json.loads(note.read_text())


def scores(model: str, german: pathlib.Path) -> str:
    def evaluate(data: pathlib.Path, **options: Any) -> dict[str, Any]:
        return evaluating.evaluate(EvaluationRequest(model, str(data), options=options, resamples=0))

    bits = evaluate(german / "unseen.txt.bz2", characters=CHARACTERS, positions=128)["bits_per_byte"]
    pairs, tags = evaluate(german / "agreement.jsonl.gz")["accuracy"], evaluate(german, probe=True)["f1"]
    return f"{bits:.3f} bits a byte, agreement {100 * pairs:.1f}, parts of speech {100 * tags:.1f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", default=[*MODELS, new_rows.BERT_TINY, MULTILINGUAL_BERT])
    parser.add_argument("--data", type=pathlib.Path, required=True)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("runs/german"))
    parser.add_argument("--precision", default="auto")
    flags = parser.parse_args()
    logging.getLogger("bertjax").setLevel(logging.ERROR)
    if missing := {name for name in ("similar", "random") if not (flags.output / name).exists()}:
        new_rows.write_starts(flags.data / "german/novels", flags.output, missing)
    for name in flags.models:
        print(name, train(name, flags) if name in MODELS else "", flush=True)
        print(" ", scores(str(flags.output / name) if name in MODELS else name, flags.data / "german"), flush=True)


if __name__ == "__main__":
    main()
