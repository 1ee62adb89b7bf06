"""`keep_best`: the weights that have scored best on dev so far, kept in the workdir so that they outlive a kill."""

import json
import logging
import math
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy

from bertjax.errors import UserError
from bertjax.finetuning.outputs import Results
from bertjax.model import parameters
from bertjax.model.parameters import Params
from bertjax.system import files, hosts
from bertjax.training import sharding

WEIGHTS = "best.safetensors"  # With their step and score inside, so that one write replaces all three.
SUMMARY = "best.json"  # Written at the end, for the user.
_RECORD = "record"  # The entry that holds a `Record`, as the bytes of its JSON.

log = logging.getLogger(__name__)


class BestScore(NamedTuple):
    step: int
    metric: str
    score: float


class BestWeights:
    """All hosts call every method, and only the first touches the files.

    The loop evaluates a step before it saves it. So after a kill, the file is at least as new as the checkpoint. It may
    be newer: the steps in between are then taken again, and their scores only tie with it.
    """

    def __init__(self, folder: files.Path, metric: str):
        self._folder = folder
        self._file = folder / WEIGHTS
        self._metric = metric
        self._record: BestScore | None = None

    def begin(self, done: int, first_evaluation: int) -> None:
        """Takes up the record of the run that has `done` steps behind it."""
        if not done:  # With no checkpoint, whatever ran here before may have had other settings.
            hosts.first(lambda: self._file.unlink(missing_ok=True))
            return
        self._record = self._stored_record()
        if self._record is None and done >= first_evaluation:
            log.warning("%s is gone, so keep_best can choose only among the steps after %d.", self._file, done)

    def consider(self, step: int, params: Params, results: Results) -> None:
        """Keeps these weights if they beat the record. Of equal scores, the earliest stands."""
        score = results["eval"][self._metric]
        if math.isnan(score) or (self._record and score <= self._record.score):
            return
        record = self._record = BestScore(step, self._metric, float(score))
        arrays = parameters.flatten(sharding.fetch(params))
        hosts.first(lambda: self._write(record, arrays))

    def finish(self) -> tuple[BestScore, Params]:
        """The record and its weights, in NumPy with the padded vocabulary."""
        record = self._stored_record()
        if record is None:
            raise UserError(
                f"{self._file} is gone, and with it the weights that keep_best chose. Put it back, or train again in "
                "another --workdir."
            )
        hosts.first(lambda: files.write_json(self._folder / SUMMARY, record._asdict()))
        arrays = self._read()
        del arrays[_RECORD]
        return record, parameters.unflatten(arrays)

    def _write(self, record: BestScore, arrays: dict[str, np.ndarray]) -> None:
        entries = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
        entries[_RECORD] = np.frombuffer(json.dumps(record._asdict()).encode(), np.uint8)
        files.write_bytes(self._file, safetensors.numpy.save(entries))

    def _stored_record(self) -> BestScore | None:
        def read() -> dict[str, Any] | None:
            return json.loads(self._read()[_RECORD].tobytes()) if self._file.exists() else None

        fields = hosts.first(read)
        return BestScore(**fields) if fields else None

    def _read(self) -> dict[str, np.ndarray]:
        try:
            return safetensors.numpy.load(self._file.read_bytes())
        except safetensors.SafetensorError as error:
            raise UserError(
                f"{self._file} is damaged ({error}). Delete it, and keep_best will choose among the later steps."
            ) from error
