"""Runs a model on text, and writes one line of JSON for each input, in order."""

import argparse
import contextlib
import json
import logging
import os
import re
import sys
from collections.abc import Iterable, Sequence

import numpy as np

from bertjax.errors import UserError
from bertjax.inference import model as inference
from bertjax.inference import records
from bertjax.interop import loader
from bertjax.interop.bundle import Bundle
from bertjax.model.config import ModelConfig
from bertjax.system import cli, files

log = logging.getLogger("bertjax.predict")


def main(argv: Sequence[str] | None = None) -> None:
    flags = _parse(sys.argv[1:] if argv is None else argv)
    source = None if flags.input == "-" else flags.input
    _check_paths(source, flags.output)
    model, *ensemble = (_load(name, flags) for name in flags.model)
    task = flags.task or model.default_task
    spec = inference.TASKS[task]
    if source is None and sys.stdin.isatty():
        model.window_tokens = 1  # Answer each line as it is typed.

    known = {option for other in inference.TASKS.values() for option in other.options}
    options = {name: value for name, value in vars(flags).items() if name in known} | {"ensemble": ensemble or None}
    results = model.stream(records.read(source, flags.format, flags.encoding, spec.pairs), task, **options)
    if source and (files.is_remote(source) or os.path.isfile(files.path(source))):  # A pipe can be read only once.
        for record in records.read(source, flags.format, flags.encoding, spec.pairs):
            spec.check(record)
    if not _write(results, flags.output):
        log.warning("%s holds no input, so there is no output.", source or "Standard input")


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bertjax predict", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--model",
        required=True,
        action="append",
        help="a Hugging Face name or folder, a TF1 checkpoint, or a workdir; repeat it for an ensemble",
    )
    add("--task", choices=inference.TASKS, help="default: that of the model's head")
    add("--input", default="-", metavar="FILE", help="one text a line, or JSON lines; default: standard input")
    add("--output", default="-", metavar="FILE", help="default: standard output")
    add("--format", choices=records.FORMATS, help="of the input; default: told from its name and first line")
    add("--encoding", default="utf-8", help="of the input")
    add("--max-length", type=int, metavar="N", help="truncate to this many tokens; default: the model's limit")
    add("--top-k", type=int, metavar="N", help="fill-mask: guesses for each mask, default 5; answer: list the N best")
    add("--null-threshold", type=float, metavar="X", help="answer: give none when that scores X above the best span")
    add("--pooling", choices=inference.POOLINGS, help="embed: default: the model's own setting, else mean")
    add("--normalize", action=argparse.BooleanOptionalAction, help="embed: scale to length 1")
    add("--layers", type=_integers, metavar="I,J", help="features: default: -1,-2,-3,-4")
    cli.add_casing(parser)
    words = list(argv)
    if "--layers" in words[:-1]:  # argparse would take "-1,-2" for a flag.
        at = words.index("--layers")
        words[at : at + 2] = [f"--layers={words[at + 1]}"]
    return parser.parse_args(words)


def _integers(text: str) -> list[int]:
    if not re.fullmatch(r" *-?\d+ *(, *-?\d+ *)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layers such as -1,-2")
    return [int(word) for word in text.split(",")]


def _check_paths(source: str | None, output: str) -> None:
    if source and not files.path(source).exists():
        raise UserError(f"{source} does not exist. --input takes a file, not the text itself.")
    if source and os.path.realpath(files.path(source)) == os.path.realpath(files.path(output)):
        raise UserError(f"--output would overwrite the input, {source}.")


def _load(name: str, flags: argparse.Namespace) -> inference.Model:
    casing = {"lowercase": flags.lowercase, "strip_accents": flags.strip_accents}
    if flags.task != "tokens":
        return inference.load(name, **casing)
    # A bare vocabulary will do, and it has no config of its own.
    tokenizer = loader.load_tokenizer(name, **casing)
    return inference.Model(Bundle(ModelConfig(vocab_size=len(tokenizer)), tokenizer), window_tokens=1)


def _write(results: Iterable[inference.Result], output: str) -> int:
    """Returns the number of lines written."""
    number = 0
    if output != "-":
        files.path(output).parent.mkdir(parents=True, exist_ok=True)
    with contextlib.nullcontext(sys.stdout.buffer) if output == "-" else files.path(output).open("wb") as stream:
        for number, result in enumerate(results, 1):
            try:
                line = json.dumps(result, ensure_ascii=False, allow_nan=False, default=np.ndarray.tolist)
            except ValueError as error:
                raise UserError(f"Result {number} is not finite. The model's weights may have diverged.") from error
            stream.write(line.encode(errors="backslashreplace") + b"\n")  # A lone surrogate becomes its JSON escape.
            if output == "-":
                stream.flush()
    return number


if __name__ == "__main__":
    sys.exit(cli.run(main))
