"""Batches from the original's pre-training TFRecords, which are already paired and masked.

Each file is checked and indexed once, into the store. After that any batch is a few reads, so resuming skips nothing.
"""

import dataclasses
import io
import itertools
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from bertjax.data.corpus.sources import File, Source
from bertjax.data.sampling import pipeline
from bertjax.data.sampling.order import shuffled
from bertjax.data.sampling.packing import Rows
from bertjax.data.sampling.recipe import RowRecipe
from bertjax.errors import UserError
from bertjax.system import bucket, files, hosts
from bertjax.system.runtime import tensorflow

_BY_TOKEN = ("input_ids", "input_mask", "segment_ids")
_BY_PREDICTION = ("masked_lm_positions", "masked_lm_ids", "masked_lm_weights")
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_SHUFFLED_TOGETHER = 16  # Neighbouring records stay together, since the original has shuffled them already.

log = logging.getLogger(__name__)


@dataclasses.dataclass
class _Neighbours:
    """Consecutive records of one file, which one request can fetch."""

    file_index: int
    first: int  # Counted within the file.
    count: int = 1


class Records:
    def __init__(self, sources: Sequence[Source]):
        """Reads the first record alone, for the shapes."""
        self._files = [item.path for source in sources for item in source.items if isinstance(item, File)]
        file = self._files[0]
        tf = tensorflow()
        try:
            serialized = next(iter(tf.data.TFRecordDataset(str(file))))
            features = tf.train.Example.FromString(serialized.numpy()).features.feature
        except Exception as error:  # TensorFlow's or protobuf's.
            bucket.raise_if_unreachable(error, file)
            raise UserError(f"{file} is not an uncompressed TFRecord file, or is damaged.") from error
        if missing := [name for name in (*_BY_TOKEN, *_BY_PREDICTION, "next_sentence_labels") if name not in features]:
            raise UserError(f"{file} holds no pre-training records: they lack {', '.join(missing)}.")
        self.length = len(features["input_ids"].int64_list.value)
        self.predictions = len(features["masked_lm_ids"].int64_list.value)

    def index(self, folder: files.Path, vocab_size: int) -> None:
        """Checks every record, each host taking some files, and loads where each record starts."""
        indexes = [folder / f"{number:05}.npy" for number in range(len(self._files))]

        def write_share() -> None:
            for file, index in list(zip(self._files, indexes, strict=True))[hosts.index() :: hosts.count()]:
                if not files.has_content(index):
                    content = io.BytesIO()
                    np.save(content, self._scan(file, vocab_size))
                    files.write_bytes(index, content.getvalue())

        hosts.each(write_share)
        self._offsets = [np.load(files.local_copy(index), mmap_mode="r") for index in indexes]
        self._firsts = np.cumsum([0, *(len(offsets) - 1 for offsets in self._offsets)])

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def shapes(self, next_sentence: bool) -> dict[str, tuple[int, type]]:
        shapes = RowRecipe(self.length, None, pack=False, next_sentence=next_sentence).shapes()
        return {name: (self.predictions if "masked" in name else width, kind) for name, (width, kind) in shapes.items()}

    def batches(
        self, start: int, stop: int, batch_size: int, rows: np.ndarray, seed: int | None, next_sentence: bool
    ) -> Iterator[Rows]:
        """The given rows of each step's global batch. Without a seed, step t takes the records from t x batch_size."""
        shapes = self.shapes(next_sentence)

        def build(step: int) -> Rows:
            numbers = [self._record_at(int(position), seed) for position in (start + step) * batch_size + rows]
            batch = self._as_rows(self._parse(list(self._read(numbers))))
            return {name: batch[name].astype(kind) for name, (_, kind) in shapes.items()}

        return pipeline.prefetched(build, stop - start, shapes, ahead=16, threads=16)

    def _record_at(self, position: int, seed: int | None) -> int:
        epoch, number = divmod(position, len(self))
        group, place = divmod(number, _SHUFFLED_TOGETHER)
        whole_groups = len(self) // _SHUFFLED_TOGETHER
        if seed is None or group == whole_groups:
            return number
        return shuffled(epoch * whole_groups + group, whole_groups, [seed]) * _SHUFFLED_TOGETHER + place

    def _read(self, numbers: list[int]) -> Iterator[bytes]:
        for neighbours in self._as_neighbours(numbers):
            file = self._files[neighbours.file_index]
            offsets = self._offsets[neighbours.file_index][neighbours.first : neighbours.first + neighbours.count + 1]
            size = int(offsets[-1] - offsets[0])
            content = files.read_range(file, int(offsets[0]), size)
            if len(content) != size:
                raise UserError(
                    f"{file} has been cut short since the run began. Put it back, and run the same command."
                )
            for begin, end in itertools.pairwise(offsets - offsets[0]):
                yield content[begin + _HEADER_BYTES : end - _FOOTER_BYTES]

    def _as_neighbours(self, numbers: list[int]) -> list[_Neighbours]:
        found: list[_Neighbours] = []
        for number, file_index in zip(numbers, np.searchsorted(self._firsts, numbers, "right") - 1, strict=True):
            in_file = number - self._firsts[file_index]
            last = found[-1] if found else None
            if last and last.file_index == file_index and last.first + last.count == in_file:
                last.count += 1
            else:
                found.append(_Neighbours(file_index, in_file))
        return found

    def _parse(self, serialized: Any) -> dict[str, np.ndarray]:
        tf = tensorflow()
        widths = dict.fromkeys(_BY_TOKEN, self.length) | dict.fromkeys(_BY_PREDICTION, self.predictions)
        features = {
            name: tf.io.FixedLenFeature([width], tf.float32 if name.endswith("weights") else tf.int64)
            for name, width in (widths | {"next_sentence_labels": 1}).items()
        }
        return {name: value.numpy() for name, value in tf.io.parse_example(serialized, features).items()}

    def _as_rows(self, parsed: dict[str, np.ndarray]) -> Rows:
        labels = parsed["next_sentence_labels"]
        return {name.replace("_lm_", "_"): value for name, value in parsed.items()} | {
            "token_type_ids": parsed["segment_ids"],
            "example_ids": parsed["input_mask"],
            "position_ids": np.broadcast_to(np.arange(self.length), parsed["input_ids"].shape),
            "cls_positions": np.zeros_like(labels),
            "next_sentence_weights": np.ones_like(labels),
        }

    def _scan(self, file: files.Path, vocab_size: int) -> np.ndarray:
        """Returns where each record starts, and at the end the file's length."""
        tf = tensorflow()
        sizes = [np.zeros(1, np.int64)]
        log.info("Checking %s.", file)
        try:
            for serialized in tf.data.TFRecordDataset(str(file), buffer_size=1 << 23).batch(4096):
                parsed = self._parse(serialized)
                largest = max(parsed["input_ids"].max(), parsed["masked_lm_ids"].max())
                if largest >= vocab_size:
                    raise UserError(
                        f"{file} has the id {largest}, but the vocabulary has {vocab_size} entries. Give the "
                        "vocabulary that the records were made with."
                    )
                sizes.append(tf.strings.length(serialized).numpy().astype(np.int64) + _HEADER_BYTES + _FOOTER_BYTES)
        except tf.errors.InvalidArgumentError as error:
            raise UserError(
                f"{file} has records that differ from the first of {self._files[0]}, which has length {self.length} "
                f"and {self.predictions} predictions. Train on one shape at a time."
            ) from error
        except tf.errors.OpError as error:
            bucket.raise_if_unreachable(error, file)
            raise UserError(f"{file} is truncated or damaged.") from error
        offsets = np.cumsum(np.concatenate(sizes))
        if offsets[-1] != file.stat().length:
            raise UserError(f"{file} is truncated after {len(offsets) - 1} records.")
        return offsets
