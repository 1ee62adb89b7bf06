"""Builds an index of made-up passages with random vectors, and times queries on it, without the embedder's own time.

python benchmarks/search_index.py --output runs/index [--passages 1000000]
"""

import argparse
import multiprocessing
import resource
import statistics
import time
from collections.abc import Iterator, Sequence

import numpy as np

from bertjax.system import files
from bertjax.tasks.search import joined, shelves
from bertjax.tasks.search.documents import Passage

WIDTH, WORDS_A_PASSAGE, VOCABULARY = 384, 50, 200_000
GENERATOR = np.random.default_rng(0)


def text(words: int) -> str:
    """Returns words that are as unevenly used as a language's."""
    return " ".join(map(str, (VOCABULARY ** GENERATOR.random(words)).astype(int).tolist()))


def embed(texts: Sequence[str]) -> np.ndarray:
    return GENERATOR.random((len(texts), WIDTH), np.float32) - 0.5


def peak_megabytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def passages(count: int) -> Iterator[Passage]:
    for number in range(count):
        if number + 1 in (count // 10, count):
            print(f"Peak memory after {number + 1:,} passages: {peak_megabytes()} MB", flush=True)
        yield Passage(number, number, "", text(WORDS_A_PASSAGE), 0)


def index(folder: str, count: int) -> shelves.Shelves:
    return shelves.in_folder(files.path(folder), "random", str(count), passages(count), embed)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", required=True)
    parser.add_argument("--passages", type=int, default=1_000_000)
    flags = parser.parse_args()
    builder = multiprocessing.Process(target=index, args=(flags.output, flags.passages))
    builder.start()
    builder.join()

    library, seconds = joined.Library(index(flags.output, flags.passages), embed, None), []
    for _ in range(11):
        began = time.perf_counter()
        library.search([text(8)], 10)
        seconds.append(time.perf_counter() - began)
    later = f"{statistics.median(seconds[1:]):.2f} s ({min(seconds[1:]):.2f} to {max(seconds[1:]):.2f})"
    print(f"The first query: {seconds[0]:.2f} s. Ten more: {later}. Peak memory: {peak_megabytes()} MB")


if __name__ == "__main__":
    main()
