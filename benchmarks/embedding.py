"""Times sentence embedding with all-MiniLM-L6-v2 in bertjax, onnxruntime and transformers, from text to vectors.

    python benchmarks/embedding.py --glue DATA/glue

They take turns on MRPC's dev sentences, so that a change in the machine's load falls on all. The peers get what
sentence-transformers gives them: sentences sorted by length, in batches. onnxruntime runs the model's published ONNX
files, with all its optimisations. The first round, in which JAX compiles, is reported apart.
"""

import argparse
import csv
import os
import pathlib
import time
from collections.abc import Callable
from typing import Any

import huggingface_hub
import numpy as np
import onnxruntime
import ratios
import tokenizers
import torch
import transformers

import bertjax
from bertjax.system import hardware, process
from bertjax.text.wordpiece.tokenizer import WordPiece

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = {"float32": "onnx/model.onnx", "int8": "onnx/model_quantized.onnx"}
MAX_LENGTH = 256
THREADS = len(os.sched_getaffinity(0))
# Each of ours, and the peer that it is held against.
RATIOS = (
    ("bertjax, float32", "onnxruntime, float32"),
    ("bertjax, float32", "transformers, float32"),
    ("bertjax, bfloat16", "onnxruntime, float32"),
    ("bertjax, bfloat16", "onnxruntime, int8"),
)

Embed = Callable[[list[str]], np.ndarray]
Encode = Callable[[dict[str, np.ndarray]], np.ndarray]  # A padded batch to its last layer.


def with_bertjax(precision: str) -> Embed:
    model = bertjax.load(MODEL, precision=precision)
    network = model.network

    def embed(texts: list[str]) -> np.ndarray:
        # A new tokenizer, so that no round finds its words cached by the one before.
        model.tokenizer = WordPiece(model.tokenizer.pieces, model.tokenizer.normalizer)
        model._network = network  # Setting the tokenizer dropped it, and with it what was compiled.
        return model.embed(texts, pooling="mean", normalize=False, max_length=MAX_LENGTH)

    return embed


def with_onnxruntime(file: str) -> Encode:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(huggingface_hub.hf_hub_download(ONNX_MODEL, file), options)
    return lambda inputs: session.run(None, inputs)[0]


def with_transformers() -> Encode:
    torch.set_num_threads(THREADS)
    model = transformers.AutoModel.from_pretrained(MODEL).eval()

    @torch.inference_mode()
    def encode(inputs: dict[str, Any]) -> np.ndarray:
        return model(**{name: torch.from_numpy(array) for name, array in inputs.items()}).last_hidden_state.numpy()

    return encode


def in_sorted_batches(encode: Encode, batch_size: int) -> Embed:
    tokenizer = tokenizers.Tokenizer.from_pretrained(MODEL)
    tokenizer.enable_truncation(MAX_LENGTH)
    tokenizer.no_padding()

    def embed(texts: list[str]) -> np.ndarray:
        pieces = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
        order = np.argsort([-len(ids) for ids in pieces], kind="stable")
        vectors = []
        for start in range(0, len(texts), batch_size):
            batch = [pieces[index] for index in order[start : start + batch_size]]
            ids = np.array([row + [0] * (len(batch[0]) - len(row)) for row in batch], np.int64)
            is_real = (ids > 0).astype(np.int64)
            hidden = encode({"input_ids": ids, "attention_mask": is_real, "token_type_ids": np.zeros_like(ids)})
            weights = (is_real / is_real.sum(1, keepdims=True)).astype(np.float32)
            vectors.append(np.einsum("bl,blh->bh", weights, hidden))
        return np.concatenate(vectors)[np.argsort(order)]

    return embed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--glue", type=pathlib.Path, required=True, help="the folder that holds MRPC")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=32, help="for the peers")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU-seconds: for one core of a busy machine")
    flags = parser.parse_args()
    clock = time.process_time if flags.cpu_time else time.perf_counter
    process.keep_freed_memory()  # As `predict` does, and for all alike.

    with open(flags.glue / "MRPC/dev.tsv", encoding="utf-8-sig") as lines:
        pairs = list(csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE))
    texts = [pair[column] for pair in pairs for column in ("#1 String", "#2 String")]
    peers = {f"onnxruntime, {form}": with_onnxruntime(file) for form, file in ONNX_FILES.items()}
    peers["transformers, float32"] = with_transformers()
    sides = {f"bertjax, {precision}": with_bertjax(precision) for precision in ("float32", "bfloat16")}
    sides |= {name: in_sorted_batches(encode, flags.batch_size) for name, encode in peers.items()}

    vectors, seconds = {}, {name: [] for name in sides}
    for index in range(1 + flags.rounds):
        for name in sorted(sides, reverse=index % 2 == 1):
            start = clock()
            vectors[name] = sides[name](texts)
            seconds[name].append(clock() - start)

    print(f"{len(texts)} sentences, on {THREADS} thread(s) with {hardware.bfloat16_units() or 'no bfloat16 units'}")
    for name, (first, *later) in seconds.items():
        difference = np.abs(vectors[name] - vectors["transformers, float32"]).max()
        print(
            f"{name:22}{len(texts) / np.median(later):8.1f} a second; the first round took {first:.1f} s; "
            f"within {difference:.1e} of transformers"
        )
    for ours, theirs in RATIOS:
        print(f"{ours}, against {theirs}: {ratios.describe(np.divide(seconds[theirs][1:], seconds[ours][1:]))}")


if __name__ == "__main__":
    main()
