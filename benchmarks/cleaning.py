"""Cleans Wikipedia with planted faults, beside datatrove, each on one core.

    python -m venv peer && peer/bin/pip install "datatrove[processing,io]" orjson
    python benchmarks/cleaning.py --data DATA --peer peer/bin/python

The faults are copies, near copies at a Jaccard similarity of 0.8, documents in six other languages, and a banner.
Speed is that of removing copies alone, from the command's start to its end. datatrove gets our MinHash settings and a
quick word splitter, and need not compress its output.
Its language filter downloads a model, and is left out.
"""

import argparse
import collections
import json
import os
import pathlib
import random
import string
import subprocess
import sys
import tempfile
import time

from bertjax.cleaning import parts
from bertjax.cleaning.words import words_of
from bertjax.data.corpus import sources
from bertjax.system import files

BANNER = "This site uses cookies. By going on you agree to our terms."
PLANTED = 300  # Of each kind.
PEER = pathlib.Path(__file__).with_name("cleaning_datatrove.py")


def read(corpus: pathlib.Path) -> list[str]:
    (source,) = sources.open_sources(str(corpus), sources.Reading())
    (whole,) = parts.parts_of(source.items, size=1 << 40)
    return ["\n".join(lines) for lines in whole.read()[0]]


def jaccard(first: str, second: str) -> float:
    a, b = ({*zip(*(words[start:] for start in range(5)), strict=False)} for words in map(words_of, (first, second)))
    return len(a & b) / len(a | b)


def near_copy(text: str, generator: random.Random) -> str:
    """Changes words at random, for as long as the similarity stays at 0.8 or more."""
    words = text.split(" ")
    places = generator.sample(range(len(words)), len(words) // 10)

    def changed(count: int) -> str:
        chosen = set(places[:count])
        return " ".join(f"x{word}" if place in chosen else word for place, word in enumerate(words))

    low, high = 0, len(places)
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if jaccard(text, changed(middle)) >= 0.8 else (low, middle - 1)
    return changed(low)


def planted(data: pathlib.Path) -> list[tuple[str, str]]:
    """Returns (kind, text) for each document."""
    generator = random.Random(0)
    good = [f"{BANNER}\n{text}" if number % 3 == 0 else text for number, text in enumerate(read(data / "wikipedia"))]
    long_enough = [text for text in good if 2000 < len(text) < 30_000]
    foreign = [text for code in ("hi", "ja", "ru", "tr", "zh") for text in read(data / f"multilingual/{code}.txt")[:50]]
    foreign += read(data / "german/novels")[::10][: PLANTED - len(foreign)]
    return [
        *(("clean", text) for text in good),
        *(("copy", text) for text in generator.sample(good, PLANTED)),
        *(("near copy", near_copy(text, generator)) for text in generator.sample(long_enough, PLANTED)),
        *(("other language", text) for text in foreign),
    ]


def write(folder: pathlib.Path, texts: list[str], name: str = "0") -> None:
    folder.mkdir(exist_ok=True)
    lines = (json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts)
    (folder / f"{name}.jsonl").write_text("".join(lines))


def timed(*arguments: object) -> tuple[float, float]:
    """Runs a command on one core. Returns its seconds, and its peak memory in MB."""
    start = time.perf_counter()
    command = ["/usr/bin/time", "-f", "%M", *map(str, arguments)]  # Our own fork would start with our memory.
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"BERTJAX_CORES": "1"})
    if done.returncode:
        sys.exit(done.stderr)
    return time.perf_counter() - start, int(done.stderr.split()[-1]) / 1024


def ours(corpus: pathlib.Path, output: pathlib.Path, *flags: str) -> tuple[float, float]:
    return timed(sys.executable, "-m", "bertjax", "clean", "--corpus", corpus, "--output", output, *flags)


def kept(folder: pathlib.Path) -> list[str]:
    return [record["text"] for file in sorted(folder.iterdir()) for _, record in files.read_json_lines(file)]


def shares_dropped(documents: list[tuple[str, str]], texts: list[str]) -> str:
    """Both tools keep the order, so each kept text belongs to the next document that has all of its lines."""
    dropped, remaining = collections.Counter[str](), collections.deque(texts)
    for kind, text in documents:
        if remaining and set(remaining[0].split("\n")) <= set(text.split("\n")):
            remaining.popleft()
        else:
            dropped[kind] += 1
    assert not remaining
    counts = collections.Counter(kind for kind, _ in documents)
    shares = ", ".join(f"{kind} {dropped[kind] / count:.1%} of {count}" for kind, count in counts.items())
    return f"dropped {shares}; banners left {sum(BANNER in text for text in texts)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=pathlib.Path, required=True)
    parser.add_argument("--peer", help="the Python of an environment with datatrove")
    flags = parser.parse_args()
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
    documents = planted(flags.data)
    texts = [text for _, text in documents]
    with tempfile.TemporaryDirectory() as scratch:
        folder = pathlib.Path(scratch)
        write(folder / "dirty", texts)
        megabytes = (folder / "dirty/0.jsonl").stat().st_size / 1e6
        for name, extra in {"default": [], "language": ["--language=en"], "web": ["--language=en", "--web"]}.items():
            seconds, memory = ours(folder / "dirty", folder / name, *extra)
            found = shares_dropped(documents, kept(folder / name / "documents"))
            print(f"clean {' '.join(extra)}: {megabytes / seconds:.1f} MB/s, {memory:.0f} MB; {found}", flush=True)
        print("  --web dropped", json.loads((folder / "web/report.json").read_text())["dropped"])
        if flags.peer:
            seconds, memory = timed(flags.peer, PEER, folder / "dirty", folder / "peer")
            found = shares_dropped(documents, kept(folder / "peer/kept"))
            print(f"datatrove: {megabytes / seconds:.2f} MB/s, {memory:.0f} MB; {found}", flush=True)

        for share in range(3):
            ours(folder / "dirty", folder / "shares", f"--shard={share}/3")
        print("Three shares give the same:", kept(folder / "shares/documents") == kept(folder / "default/documents"))
        letters = string.ascii_lowercase
        for shift in range(1, 10):  # Each shift of the alphabet gives other words.
            table = str.maketrans(letters, letters[shift:] + letters[:shift])
            write(folder / "dirty", [text.translate(table) for text in texts], str(shift))
        seconds, memory = ours(folder / "dirty", folder / "tenfold")
        print(f"Ten times the text, {10 * megabytes:.0f} MB: {10 * megabytes / seconds:.1f} MB/s, {memory:.0f} MB")


if __name__ == "__main__":
    main()
