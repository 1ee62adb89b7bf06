"""Exports a classifier and an embedder to ONNX, and compares int8 with float32 in score, size and speed.

    python benchmarks/onnx_export.py --glue DATA/glue

Speed is in CPU-seconds on one thread, with the two files taking each batch in turn, so other work on the machine
affects both alike.
"""

import argparse
import csv
import pathlib
import tempfile
import time

import numpy as np
import scipy.stats

import bertjax
from bertjax import tasks
from bertjax.interop.onnx import model_file
from bertjax.text.examples import lay_out, padded_batch

FILES = {"float32": model_file.FLOAT32, "int8": model_file.INT8}


def read(file):
    with open(file, encoding="utf-8") as lines:
        return list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))


def measure(name, output, texts, score, batch_size):
    model = bertjax.load(name)
    examples = [lay_out(model.tokenizer.template, model.tokenizer.encode(text).ids) for text in texts]
    by_length = np.argsort([example.length for example in examples], kind="stable")
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch, "model")
        model.save(folder, "onnx", int8=True)
        sizes = {form: (folder / file).stat().st_size for form, file in FILES.items()}
        sessions = {form: model_file.open_session(folder / file, threads=1) for form, file in FILES.items()}

    found = {form: [] for form in FILES}
    seconds = dict.fromkeys(FILES, 0.0)
    for start in range(0, len(examples), batch_size):
        batch = [examples[index] for index in by_length[start : start + batch_size]]
        inputs = padded_batch(batch, model.tokenizer.pad_id)
        for form, run in sessions.items():
            began = time.thread_time()
            found[form].append(run(inputs)[output])
            seconds[form] += time.thread_time() - began
    values = {form: np.concatenate(batches)[np.argsort(by_length)] for form, batches in found.items()}

    sample = slice(None, None, len(texts) // 64)
    if output == "logits":
        ours = np.stack(
            model.network.task_logits(tasks.of_model(model.bundle).head(model.bundle.task.labels), examples[sample])
        )
    else:
        ours = model.embed(texts[sample])
    difference = np.abs(values["float32"][sample] - ours).max()
    print(f"{name}: float32 is within {difference:.1e} of bertjax on {len(ours)} texts")
    for form in FILES:
        print(
            f"  {form:8} score {100 * score(values[form]):.2f}  "
            f"{sizes[form] / 1e6:.1f} MB ({sizes[form] / sizes['float32']:.2f} x)  "
            f"{len(texts) / seconds[form]:.1f} texts a CPU-second ({seconds['float32'] / seconds[form]:.2f} x)"
        )
    return {form: 100 * score(values[form]) for form in FILES}


def sst2(glue, batch_size):
    reviews = read(glue / "SST-2/dev.tsv")

    def accuracy(logits):
        return np.mean(logits.argmax(-1) == [int(review["label"]) for review in reviews])

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    return measure(name, "logits", [review["sentence"] for review in reviews], accuracy, batch_size)


def stsb(glue, batch_size):
    pairs = read(glue / "STS-B/dev.tsv")

    def spearman(unit_vectors):
        first, second = np.split(unit_vectors, 2)
        return scipy.stats.spearmanr((first * second).sum(-1), [float(pair["score"]) for pair in pairs]).statistic

    texts = [pair[column] for column in ("sentence1", "sentence2") for pair in pairs]
    return measure("sentence-transformers/all-MiniLM-L6-v2", "sentence_embedding", texts, spearman, batch_size)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--glue", type=pathlib.Path, required=True, help="the folder that holds SST-2 and STS-B")
    parser.add_argument("--batch-size", type=int, default=16)
    flags = parser.parse_args()
    sst2(flags.glue, flags.batch_size)
    stsb(flags.glue, flags.batch_size)


if __name__ == "__main__":
    main()
