"""What the `predict` command does: models and a file of inputs in, one line of JSON for each out."""

import dataclasses
import json
import logging
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

import numpy as np

from bertjax.data.labelled import inputs
from bertjax.errors import UserError
from bertjax.inference.loaded import Result
from bertjax.inference.model import Model, load, modes
from bertjax.interop import loader
from bertjax.interop.bundle import Bundle
from bertjax.model.config import ModelConfig
from bertjax.system import files

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Request:
    models: Sequence[str]  # Several are an ensemble.
    mode: str | None  # None is that of the first model's head.
    source: str | None  # None is standard input.
    output: str | None  # None is standard output.
    format: str | None
    encoding: str
    lowercase: bool | None
    strip_accents: bool | None
    options: Mapping[str, Any]  # Of `Model.predict`. Those that are None were not given.


def run(request: Request) -> None:
    source = request.source
    _check_paths(source, request.output)
    model, *ensemble = (_load(name, request) for name in request.models)
    name = request.mode or model.default_task
    mode = modes()[name]
    if source is None and sys.stdin.isatty():
        model.window_tokens = 1  # Answer each line as it is typed.

    def read() -> Iterator[inputs.Input]:
        return inputs.read(source, request.format, request.encoding, mode.takes_pairs)

    results = model.stream(read(), name, ensemble=ensemble or None, **request.options)
    if source and (files.is_remote(source) or os.path.isfile(files.path(source))):  # A pipe can be read only once.
        for given in read():
            mode.check(given)

    if request.output is None:
        count = _write(results, sys.stdout.buffer, flush=True)
    else:
        with files.replacing(request.output) as stream:
            count = _write(results, stream, flush=not stream.seekable())
    if not count:
        log.warning("%s holds no input, so there is no output.", source or "Standard input")


def _check_paths(source: str | None, output: str | None) -> None:
    if source and not files.path(source).exists():
        raise UserError(f"{source} does not exist. --input takes a file, not the text itself.")
    if source and output and os.path.realpath(files.path(source)) == os.path.realpath(files.path(output)):
        raise UserError(f"--output would overwrite the input, {source}.")


def _load(name: str, request: Request) -> Model:
    if request.mode != "tokens":
        return load(name, lowercase=request.lowercase, strip_accents=request.strip_accents)
    # A bare vocabulary will do, and it has no config of its own.
    tokenizer = loader.load_tokenizer(name, lowercase=request.lowercase, strip_accents=request.strip_accents)
    return Model(Bundle(ModelConfig(vocab_size=len(tokenizer)), tokenizer), window_tokens=1)


def _write(results: Iterable[Result], stream: BinaryIO, flush: bool) -> int:
    """Returns the number of lines written. `flush` is for a reader that is waiting for each."""
    number = 0
    for number, result in enumerate(results, 1):
        try:
            line = json.dumps(result, ensure_ascii=False, allow_nan=False, default=np.ndarray.tolist)
        except ValueError as error:
            raise UserError(f"Result {number} is not finite. The model's weights may have diverged.") from error
        stream.write(line.encode(errors="backslashreplace") + b"\n")  # A lone surrogate becomes its JSON escape.
        if flush:
            stream.flush()
    return number
