"""Scores a model on a labelled file, or a pre-trained one on a corpus or minimal pairs, and prints one JSON object."""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from bertjax import evaluating
from bertjax.data.corpus.layouts import Reading
from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.evaluating import corpus
from bertjax.evaluating.request import EvaluationRequest
from bertjax.probing.probe import LENGTH
from bertjax.system import cache, cli, process
from bertjax.tasks import outcomes

_OPTIONS = (
    "baseline",
    "characters",
    "retriever",
    "candidates",
    "width",
    "joined",
    "positions",
    "probe",
    "good",
    "bad",
    "group",
)
# The `data.*` keys that say how a file is read, with their defaults. The others find a run's files.
_DATA_KEYS = {
    key: default
    for key, default in (dataclasses.asdict(ReadOptions()) | dataclasses.asdict(Reading())).items()
    if key not in ("path", "train", "dev", "test", "extra", "unlabelled")
}
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_LIST_OF_NUMBERS = re.compile(r"\[\n[-+.,e\d\s]+\]")


def main(argv: Sequence[str] | None = None) -> None:
    flags, overrides = cli.parse(_parser(), argv)
    if flags.config:
        from bertjax import config

        config.load(flags.config)
    given = {name: value for name, value in vars(flags).items() if value is not None}
    if flags.resamples < 0:
        raise UserError(f"--resamples={flags.resamples} must be 0 or more.")
    cache.keep_compiled_programs()
    process.keep_freed_memory()
    request = EvaluationRequest(
        model_name=flags.model,
        path=flags.data,
        data_keys=_data_keys(overrides) | {key: value for key, value in given.items() if key in _DATA_KEYS},
        max_length=flags.max_length,
        options={name: value for name, value in given.items() if name in _OPTIONS},
        resamples=flags.resamples,
        lowercase=flags.lowercase,
        strip_accents=flags.strip_accents,
    )
    text = json.dumps(evaluating.evaluate(request), indent=2, ensure_ascii=False)
    # An interval, or a row of the confusion matrix, reads better on one line.
    text = _LIST_OF_NUMBERS.sub(lambda found: json.dumps(json.loads(found.group())), text)
    sys.stdout.buffer.write(text.encode(errors="backslashreplace") + b"\n")
    sys.stdout.buffer.flush()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="bertjax evaluate",
        description=__doc__,
        epilog="Any key that tells `finetune` or `train` how to read a file may be set with --config.data.KEY=VALUE.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--model", required=True, help="a Hugging Face name or folder, a TF1 checkpoint, or WORKDIR[@STEP]")
    add("--data", metavar="PATH", help="a labelled file, a corpus or minimal pairs; default: the run's dev set")
    add("--max-length", type=int, metavar="N", help=f"default: as fine-tuned, or {LENGTH} for a corpus")
    add("--resamples", type=int, default=outcomes.RESAMPLES, metavar="N", help="for the intervals; 0 leaves them out")
    add("--baseline", metavar="MODEL", help="a model to compare with, for all but a fine-tuned head")
    add("--encoding", help="default: utf-8")
    cli.add_casing(parser)
    cli.add_task_file(parser)

    add = parser.add_argument_group("a labelled file").add_argument
    add("--probe", action="store_const", const=True, help="fit a linear classifier or tagger on the frozen model")
    add("--text", metavar="COLUMN", help="default: the column that the model was trained on")
    add("--text-pair", metavar="COLUMN", help="likewise")
    add("--label", metavar="COLUMN", help="likewise")
    add("--labels", metavar="A,B", help="what the file calls the model's classes, in the model's order")
    add("--columns", metavar="A,B", help="the columns of a file that has no header")
    add("--sheet", help="of a workbook")
    add("--skip-unlabelled", action="store_const", const=True, help="leave out the rows that have no label")

    add = parser.add_argument_group("a corpus").add_argument
    add("--characters", type=int, metavar="N", help=f"score a sample of this size; default: {corpus.CHARACTERS:,}")
    add("--positions", type=int, metavar="N", help=f"how far the loss by position goes; default: {corpus.POSITIONS}")

    add = parser.add_argument_group("minimal pairs").add_argument
    add("--good", metavar="COLUMN", help="default: sentence_good")
    add("--bad", metavar="COLUMN", help="default: sentence_bad")
    add("--group", metavar="COLUMN", help="default: UID, group or phenomenon, if there is one")

    add = parser.add_argument_group("an embedder or reranker").add_argument
    add("--retriever", metavar="MODEL", help="a reranker's first stage: an embedder, or bm25")
    add("--candidates", type=int, metavar="N", help="how many passages a reranker is given for each query")
    add("--joined", action="store_const", const=True, help="score what `search` gives: BM25 and the embedder together")
    add("--width", type=int, metavar="N", help="keep only the first N numbers of each vector")
    return parser


def _data_keys(overrides: Mapping[str, str]) -> dict[str, Any]:
    """Returns the values of the --config.data.KEY=VALUE flags, which the readers' messages advise."""
    keys: dict[str, Any] = {}
    for dotted, text in overrides.items():
        section, _, key = dotted.partition(".")
        if section != "data" or key not in _DATA_KEYS:
            raise UserError(f"evaluate has no --config.{dotted}. Its data.* keys are {', '.join(_DATA_KEYS)}.")
        if type(_DATA_KEYS[key]) is int:
            if not text.isdecimal():
                raise UserError(f"--config.{dotted}={text} is not a whole number.")
            keys[key] = int(text)
        elif not isinstance(_DATA_KEYS[key], bool):
            keys[key] = text
        elif text.lower() in _BOOLEANS:
            keys[key] = _BOOLEANS[text.lower()]
        else:
            raise UserError(f"--config.{dotted}={text} is not True or False.")
    return keys


if __name__ == "__main__":
    sys.exit(cli.run(main))
