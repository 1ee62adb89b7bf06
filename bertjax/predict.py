"""Runs a model on text, and writes one result for each input, in order: a line of JSON, or a row of a table."""

import argparse
import re
import sys
from collections.abc import Sequence

from bertjax import tasks
from bertjax.data.labelled import inputs
from bertjax.inference import command
from bertjax.model.config import PRECISIONS
from bertjax.system import cache, cli
from bertjax.tasks.search import vectors

_FORMAT_HELP = "of the input: text is a text a line, and document one whole; default: told from its name and first line"


def main(argv: Sequence[str] | None = None) -> None:
    flags = _parse(sys.argv[1:] if argv is None else argv)
    if flags.config:
        from bertjax import config

        config.load(flags.config)
    known = {option for task in tasks.by_name().values() for option in task.options}
    request = command.PredictionRequest(
        models=flags.model,
        task=flags.task,
        source=None if flags.input == "-" else flags.input,
        reading=inputs.InputOptions(
            format=flags.format or "",
            encoding=flags.encoding,
            text=flags.text,
            text_pair=flags.text_pair,
            columns=flags.columns,
            sheet=flags.sheet,
            header_row=flags.header_row,
            skip_bad_rows=flags.skip_bad_rows,
        ),
        output=None if flags.output == "-" else flags.output,
        output_format=flags.output_format,
        escape_formulas=flags.escape_formulas,
        lowercase=flags.lowercase,
        strip_accents=flags.strip_accents,
        options={name: value for name, value in vars(flags).items() if name in known},
        precision=flags.precision,
    )
    cache.keep_compiled_programs()
    command.run(request)


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bertjax predict", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add(
        "--model",
        required=True,
        action="append",
        help="a Hugging Face name or folder, a TF1 checkpoint, or a workdir; repeat it for an ensemble",
    )
    add("--task", metavar="NAME", help=f"{', '.join(tasks.by_name())}; default: that of the model's head")
    add("--input", default="-", metavar="FILE", help="a table, JSON lines or one text a line; default: standard input")
    add("--format", choices=inputs.INPUT_FORMATS, help=_FORMAT_HELP)
    add("--encoding", default="utf-8", help="of the input")
    add("--text", default="", metavar="COLUMN", help="default: the column that the model was trained on, else text")
    add("--text-pair", default="", metavar="COLUMN", help="likewise for a pair's second text; none leaves it out")
    add("--columns", default="", metavar="A,B", help="the names of the columns, for a table that has no header")
    add("--sheet", default="", metavar="NAME", help="of a workbook; default: the one that has the text's column")
    add("--header-row", type=int, default=0, metavar="N", help="counted from 1; default: found by the text's column")
    add("--skip-bad-rows", action="store_true", help="leave out rows with the wrong number of cells, and list them")
    add(
        "--output",
        default="-",
        metavar="FILE",
        help="a .csv, .tsv, .xlsx or .parquet file gets the input's columns and then the results', and any other gets "
        "JSON lines; default: standard output",
    )
    add("--output-format", choices=command.OUTPUT_FORMATS, help="default: told from the output's name, else jsonl")
    add(
        "--escape-formulas",
        action=argparse.BooleanOptionalAction,
        help="in CSV or TSV output, put ' before a cell of the input that a spreadsheet would run, such as =1+1; "
        "default: unless the input is CSV or TSV too",
    )
    add(
        "--precision",
        choices=PRECISIONS,
        default="float32",
        help="of the matrix products; bfloat16 is faster on accelerators and some CPUs, and keeps about two digits",
    )
    add("--max-length", type=int, metavar="N", help="truncate to this many tokens; default: the model's limit")
    add("--top-k", type=int, metavar="N", help="fill-mask: guesses for each mask, default 5; answer: list the N best")
    add("--null-threshold", type=float, metavar="X", help="answer: give none when that scores X above the best span")
    add("--pooling", choices=vectors.POOLINGS, help="embed: default: the model's own setting, else mean")
    add("--normalize", action=argparse.BooleanOptionalAction, help="embed: scale to length 1")
    add("--prompt", metavar="NAME", help="embed: put the model's prompt of this name, such as query, before each text")
    add("--width", type=int, metavar="N", help="embed: keep only the first N numbers, normalised again")
    add("--layers", type=_integers, metavar="I,J", help="features: default: -1,-2,-3,-4")
    cli.add_casing(parser)
    cli.add_task_file(parser)
    words = list(argv)
    if "--layers" in words[:-1]:  # argparse would take "-1,-2" for a flag.
        at = words.index("--layers")
        words[at : at + 2] = [f"--layers={words[at + 1]}"]
    return parser.parse_args(words)


def _integers(text: str) -> list[int]:
    if not re.fullmatch(r" *-?\d+ *(, *-?\d+ *)*", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of layers such as -1,-2")
    return [int(word) for word in text.split(",")]


if __name__ == "__main__":
    sys.exit(cli.run(main))
