"""Times sentence embedding in bertjax and in transformers, on the same sentences, from text to vectors.

    python benchmarks/embedding.py --input ../shared/data/wikipedia/wiki_00

The two take turns, so that a change in the machine's load falls on both. transformers gets what sentence-transformers
gives it: sentences sorted by length, in batches of 32. The first round, in which JAX compiles, is reported apart.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable

import jax
import numpy as np
import torch
import transformers

import bertjax
from bertjax.system import files
from bertjax.text import sentences

Embed = Callable[[list[str]], np.ndarray]


def with_transformers(name: str, max_length: int, batch_size: int) -> Embed:
    device = "cuda" if jax.default_backend() == "gpu" else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name).to(device).eval()

    @torch.inference_mode()
    def embed(texts: list[str]) -> np.ndarray:
        order = np.argsort([-len(text) for text in texts], kind="stable")
        vectors = []
        for start in range(0, len(texts), batch_size):
            batch = [texts[index] for index in order[start : start + batch_size]]
            inputs = tokenizer(batch, padding=True, truncation=True, max_length=max_length, return_tensors="pt")
            real = inputs.to(device)["attention_mask"][..., None]
            vectors.append((model(**inputs).last_hidden_state * real).sum(1) / real.sum(1))
        return torch.cat(vectors).cpu().numpy()[np.argsort(order)]

    return embed


def timed(embed: Embed, texts: list[str]) -> tuple[float, float, np.ndarray]:
    """Seconds on the clock, seconds of CPU time, and the vectors."""
    wall, cpu = time.perf_counter(), time.process_time()
    vectors = embed(texts)
    return time.perf_counter() - wall, time.process_time() - cpu, vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--input", required=True, help="a text file, which is split into sentences")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--sentences", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--max-length", type=int, default=256)
    parser.add_argument("--batch-size", type=int, default=32, help="for transformers")
    flags = parser.parse_args()

    found = (text for _, line in files.read_lines(flags.input) for text in sentences.split(line))
    texts = list(itertools.islice(found, flags.sentences))
    model = bertjax.load(flags.model)

    def ours(texts: list[str]) -> np.ndarray:
        # A new tokenizer, so that no round finds its words cached by the one before.
        model.tokenizer = bertjax.Tokenizer(model.tokenizer.pieces, model.tokenizer.normalizer)
        return model.embed(texts, pooling="mean", normalize=False, max_length=flags.max_length)

    sides = {"bertjax": ours, "transformers": with_transformers(flags.model, flags.max_length, flags.batch_size)}
    first = {name: timed(embed, texts) for name, embed in sides.items()}
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in sides}
    for index in range(flags.rounds):
        for name in sorted(sides, reverse=index % 2 == 1):
            times[name].append(timed(sides[name], texts)[:2])

    print(f"{flags.model}, {len(texts)} sentences, float32 on {jax.devices()[0].device_kind}")
    print(f"Largest difference between the vectors: {np.abs(first['bertjax'][2] - first['transformers'][2]).max():.1e}")
    for name in sides:
        rate = len(texts) / statistics.median(wall for wall, _ in times[name])
        print(f"{name:13}{rate:8.1f} sentences a second; the first round took {first[name][0]:.1f} s")
    speedups = np.array(times["transformers"]) / np.array(times["bertjax"])
    for clock, ratios in zip(("Wall-clock", "CPU-time"), speedups.T, strict=True):
        spread = f"{ratios.min():.2f} to {ratios.max():.2f} over {flags.rounds} rounds"
        print(f"{clock} speed of bertjax relative to transformers: {np.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main()
