"""What the commands `predict` and `search` do: models and a file of inputs in, one result for each out."""

import bz2
import contextlib
import dataclasses
import functools
import gzip
import itertools
import json
import logging
import math
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import IO, Any, BinaryIO

import numpy as np

from bertjax import tasks
from bertjax.data.labelled import inputs
from bertjax.data.labelled.inputs import Input, InputFile, open_file
from bertjax.data.tables import arrow, delimited, xlsx
from bertjax.data.tables.output import CopiedColumns, ResultColumns, ResultRow, ResultTable, cell_text
from bertjax.data.tables.row import Formula, Header, column_key
from bertjax.data.tables.source import FORMATS, OTHER_SPREADSHEETS
from bertjax.errors import UserError
from bertjax.inference.model import Model, load
from bertjax.interop import loader
from bertjax.interop.bundle import Bundle
from bertjax.model.config import ModelConfig
from bertjax.system import files, progress
from bertjax.tasks.predicting import InferenceTask, Prediction
from bertjax.tasks.search import joined, ranking
from bertjax.tasks.search.documents import DocumentFiles

OUTPUT_FORMATS = ("jsonl", "csv", "tsv", "xlsx", "parquet")

_QUERIES_AT_ONCE = 256
_NOT_WRITTEN = (*OTHER_SPREADSHEETS, ".xlsm", ".arrow", ".feather")
_COMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open}
# The names of what a model's folder or a workdir holds.
_OF_A_MODEL = re.compile(
    r"(.*config|tokenizer|vocab|modules|results|special_tokens_map)\.json|(metrics|(dev|test)_predictions)\.jsonl"
    r"|(vocab|merges)\.txt|.*\.(safetensors|bin|model|onnx|md)"
)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class PredictionRequest:
    models: Sequence[str]  # Several are an ensemble.
    task: str | None  # None is that of the first model's head.
    source: str | None  # None is standard input.
    reading: inputs.InputOptions
    output: str | None  # None is standard output.
    output_format: str | None  # None is told from the output's name.
    escape_formulas: bool | None  # In the input's own cells, for CSV and TSV. None does unless the input is either.
    lowercase: bool | None
    strip_accents: bool | None
    options: Mapping[str, Any]  # Of `Model.predict`. Those that are None were not given.
    precision: str = "float32"


def run(request: PredictionRequest) -> None:
    if request.output == "/dev/stdout":  # It may lead to a file, which is then to be written to and not replaced.
        request = dataclasses.replace(request, output=None)
    _check_paths(request.source, request.output, request.models)
    form = _output_format(request)
    model, *ensemble = (_load(name, request) for name in request.models)
    task = tasks.named(request.task or tasks.default_name(model.bundle, model.parts))
    is_typed = request.source is None and sys.stdin.isatty()
    if is_typed:
        model.chunk_tokens = 1  # Answer each line as it is typed.

    with open_file(request.source, request.reading, task.columns_for(model.bundle), twice=form != "jsonl") as file:
        is_checked_first = file.arriving is None
        inputs, originals = itertools.tee(file.read(quiet=is_checked_first))
        results = model.stream(
            inputs, task.name, ensemble=ensemble or None, **request.options
        )  # It checks the options.
        own = _check_inputs(file, task, for_table=form != "jsonl")
        if form == "xlsx":
            xlsx.check_fits(own)
        if not is_typed:
            results = progress.logged(results, "Predicting", own.row_count if is_checked_first else None)

        with _opened_output(request.output) as stream:
            if form == "jsonl":
                flush = request.output is None or not stream.seekable()
                count = _write_lines(_with_ids(results, originals), stream, flush)
            else:
                count = own.row_count
                table = _table(own, originals, results, task, form)
                _write_table(table, stream, form, file, request.escape_formulas)
                stream.flush()
            if not count and request.output and _holds_something(request.output):
                raise UserError(f"{file.source} holds no input, so {request.output} is left as it was.")
    if not count:
        log.warning("%s holds no input, so there is no output.", file.source)
    elif form != "jsonl" and request.output:
        log.info("Wrote %s row(s) to %s.", f"{count:,}", request.output)


def search(
    model_name: str,
    documents: DocumentFiles,
    index: str | None,
    reranker_name: str | None,
    top_k: int,
    source: str | None,
    output: str | None,
) -> None:
    output = None if output == "/dev/stdout" else output
    _check_paths(source, output, [name for name in (model_name, reranker_name) if name])
    for file in documents.by_name.values():
        if output and _same_file(str(file), output):
            raise UserError(f"{output} is one of the documents. Choose another name for --output.")
    if output and FORMATS.get(files.suffix(output), "jsonl") != "jsonl":
        raise UserError(f"search writes JSON lines, and {output} is named as a table. End its name in .jsonl.")
    model, reranker = load(model_name), load(reranker_name) if reranker_name else None
    joined.check(model, reranker, top_k)

    flags, columns = inputs.InputOptions(encoding=documents.encoding), inputs.InputColumns(first_column="query")
    with open_file(source, flags, columns) as file:
        is_arriving = file.arriving is not None
        for given in () if is_arriving else file.read(quiet=True):  # A bad query should not wait for the documents.
            given.string("text")
        library = joined.open_library(model, documents, index, reranker)
        queries, originals = itertools.tee(file.read())
        chunks = ranking.in_blocks((given.string("text") for given in queries), 1 if is_arriving else _QUERIES_AT_ONCE)
        results = (result for chunk in chunks for result in library.results(chunk, top_k))
        with _opened_output(output) as stream:
            if (
                not _write_lines(_with_ids(results, originals), stream, flush=True)
                and output
                and _holds_something(output)
            ):
                raise UserError(f"{file.source} holds no query, so {output} is left as it was.")


def _check_paths(source: str | None, output: str | None, models: Sequence[str]) -> None:
    """Refuses an output that would take the place of something that the user still needs."""
    if source and not files.path(source).exists():
        raise UserError(f"{source} does not exist. --input takes a file, not the text itself.")
    if _same_file(source or sys.stdin, output or sys.stdout):
        raise UserError(f"The output would overwrite the input, {source or output or 'which is the same file'}.")
    if not output or not files.path(output).exists():
        return
    if os.path.isdir(files.path(output)):
        raise UserError(f"{output} is a folder. --output takes a file's name, such as scored.csv.")
    if not files.is_remote(output) and not os.access(files.path(output), os.W_OK):
        raise UserError(f"{output} is read-only. Choose another name for --output.")
    target = files.absolute(output)
    if source and files.absolute(source) in (target, *target.parents):
        raise UserError(f"The output would overwrite the input, {source}.")
    for model in models:
        place = files.absolute(model)
        if place == target or (place in target.parents and _OF_A_MODEL.fullmatch(target.name)):
            raise UserError(f"{output} is a file of the model {model}. Choose another name for --output.")


def _same_file(first: str | IO[str], second: str | IO[str]) -> bool:
    """Whether two names or open streams are one ordinary file on this machine."""
    try:
        found = [os.stat(os.path.expanduser(one) if isinstance(one, str) else one.fileno()) for one in (first, second)]
    except (OSError, ValueError):  # There is no such file, or a stream has none behind it.
        return False
    return os.path.samestat(*found) and stat.S_ISREG(found[0].st_mode)


def _holds_something(output: str) -> bool:
    return files.path(output).is_file() and files.has_content(files.path(output))


def _output_format(request: PredictionRequest) -> str:
    output = request.output or ""
    suffix = files.suffix(output)
    _, ending = os.path.splitext(output.lower())
    if suffix in _NOT_WRITTEN and not request.output_format:
        raise UserError(
            f"bertjax does not write {suffix} files. End --output in .xlsx, .csv, .tsv, .parquet or .jsonl."
        )
    named = suffix.removeprefix(".")
    form = request.output_format or (named if named in OUTPUT_FORMATS else "jsonl")
    is_binary = form in ("xlsx", "parquet")
    if ending != suffix and (is_binary or ending not in _COMPRESSORS):
        raise UserError(f"bertjax does not write {form} as {ending}. Only CSV, TSV and JSON lines may be .gz or .bz2.")
    if is_binary and not output and sys.stdout.isatty():
        raise UserError(f"The format {form} is not text. Name a file for it with --output.")
    return form


def _check_inputs(file: InputFile, task: InferenceTask, for_table: bool) -> CopiedColumns:
    """Reads a file to its end before the model runs, unless it is a pipe. Only a table needs more than the count."""
    own = CopiedColumns()
    if file.arriving is not None:
        return own
    for given in progress.logged(file.read(), f"Checking {file.source}"):
        task.parse(given)
        if for_table and given.row:
            own.add(given.row)
        else:
            own.row_count += 1
    return own


@contextlib.contextmanager
def _opened_output(output: str | None) -> Iterator[BinaryIO]:
    if output is None:
        yield sys.stdout.buffer
        return
    _, ending = os.path.splitext(output.lower())
    with files.replacing(output) as stream:
        if ending not in _COMPRESSORS:
            yield stream
            return
        with _COMPRESSORS[ending](stream, "wb") as compressed:
            yield compressed


def _with_truncated(result: Prediction) -> Prediction:
    """Returns a result that says how much was cut, even if nothing was. Any margin stays last, to sort by."""
    margin = {"margin": result.pop("margin")} if "margin" in result else {}
    return result | {"truncated": result.get("truncated", 0)} | margin


def _table(
    own: CopiedColumns, inputs: Iterable[Input], results: Iterator[Prediction], task: InferenceTask, form: str
) -> ResultTable:
    if task.truncates:
        results = map(_with_truncated, results)
    first = next(results, None)
    if first is None:
        return ResultTable(own, [], [])
    columns = ResultColumns(first, task.result_columns, splits_vectors=form != "parquet")

    def rows() -> Iterator[ResultRow]:
        for number, (result, given) in enumerate(zip(itertools.chain([first], results), inputs, strict=True), 1):
            if not _is_finite(result):
                raise _not_finite(number)
            assert given.row is not None
            yield ResultRow(given.row, columns.values(result, given.where))

    return ResultTable(own, columns.beside(own), rows())


def _write_table(
    table: ResultTable, stream: BinaryIO, form: str, file: InputFile, escape_formulas: bool | None
) -> None:
    if form == "xlsx":
        xlsx.write(table, stream)
    elif form == "parquet":
        arrow.write_parquet(table, stream, arrow.batches(file.source) if file.format in ("parquet", "arrow") else None)
    else:
        if escape_formulas is None:
            # A CSV file's cells are no more dangerous on the way out than on the way in. Any other file's would be.
            escape_formulas = file.format not in inputs.DELIMITED
        # Where the decimal mark is a comma, a spreadsheet program opens only a file with semicolons as a table.
        delimiter = "\t" if form == "tsv" else file.delimiter().strip("\t") or ","
        delimited.write(table, stream, delimiter, escape_formulas, marks_utf8=inputs.has_byte_order_mark(file))


def _load(name: str, request: PredictionRequest) -> Model:
    if request.task is None or tasks.named(request.task).parts:
        return load(name, lowercase=request.lowercase, strip_accents=request.strip_accents, precision=request.precision)
    # A bare vocabulary will do, and it has no config of its own.
    tokenizer = loader.load_tokenizer(name, lowercase=request.lowercase, strip_accents=request.strip_accents)
    return Model(Bundle(ModelConfig(vocab_size=len(tokenizer)), tokenizer), chunk_tokens=1)


def _with_ids(results: Iterable[Prediction], inputs: Iterable[Input]) -> Iterator[Prediction]:
    """Puts each input's `id`, if it has one, before its result."""
    for result, given in zip(results, inputs, strict=True):
        row = given.row
        place = _place_of_id(row.header) if row else None
        if row is None or place is None:
            yield result
            continue
        value = row.shown[place]
        if isinstance(value, Formula):
            raise value.refusal(row.where)
        is_json = isinstance(value, str | int | None) or (isinstance(value, float) and math.isfinite(value))
        yield {"id": value if is_json else cell_text(value), **result}


@functools.lru_cache(16)
def _place_of_id(header: Header) -> int | None:
    """Returns the index of a column such as id, ID or _id. Of several, only one called id counts."""
    places = [place for place, name in enumerate(header.written) if column_key(name) == "id"]
    if len(places) > 1:
        places = [place for place in places if header.written[place] == "id"]
    return places[0] if len(places) == 1 else None


def _write_lines(results: Iterable[Prediction], stream: BinaryIO, flush: bool) -> int:
    """Returns the number of lines written. `flush` is for a reader that is waiting for each."""
    number = 0
    for number, result in enumerate(results, 1):
        try:
            line = json.dumps(result, ensure_ascii=False, allow_nan=False, default=np.ndarray.tolist)
        except ValueError as error:
            raise _not_finite(number) from error
        stream.write(line.encode(errors="backslashreplace") + b"\n")  # A lone surrogate becomes its JSON escape.
        if flush:
            stream.flush()
    return number


def _is_finite(value: Any) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, np.ndarray):
        return bool(np.isfinite(value).all())
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    return all(map(_is_finite, value)) if isinstance(value, list) else True


def _not_finite(number: int) -> UserError:
    return UserError(f"Result {number} is not finite. The model's weights may have diverged.")
