"""Data sets named `tfds:NAME[@DATA_DIR]`. TensorFlow loads only when one is opened."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from bertjax.data.tables.row import ClassLabel
from bertjax.errors import UserError
from bertjax.system import bucket
from bertjax.system.runtime import tensorflow


def open_builder(source: str) -> Any:
    """The prepared data set. Only one without a DATA_DIR is downloaded, to TFDS's own folder."""
    tensorflow()
    import tensorflow_datasets as tfds

    name, _, data_dir = source.removeprefix("tfds:").partition("@")
    try:
        builder = tfds.builder(name, data_dir=data_dir or None)
        if not data_dir and not builder.is_prepared():
            builder.download_and_prepare(download_config=tfds.download.DownloadConfig(try_download_gcs=False))
    except Exception as error:  # TFDS has no common error type, and its message for a wrong name lists every name.
        bucket.raise_if_unreachable(error, data_dir)
        first_line, *_ = str(error).splitlines() or [repr(error)]
        raise UserError(f"{source} cannot be opened: {first_line[:300]}") from error
    if not builder.is_prepared() or not builder.info.splits:
        raise UserError(f"{source} is not prepared in {builder.data_dir}. Run `tfds build {name} --data_dir=DIR`.")
    return builder


def check_text_feature(builder: Any, key: str) -> None:
    texts = [
        name
        for name, feature in builder.info.features.items()
        if getattr(feature, "shape", None) == () and feature.tf_dtype == "string"
    ]
    if key not in texts:
        raise UserError(
            f'tfds:{builder.name} has no text feature "{key}". Set data.text_key to one of: {", ".join(texts)}.'
        )


def training_slices(builder: Any, size: int) -> list[tuple[str, int]]:
    """The train split, or the only one, as (split expression, bytes) of about `size` bytes each."""
    splits = builder.info.splits
    if "train" not in splits and len(splits) > 1:
        raise UserError(f"tfds:{builder.name} has no train split, only {', '.join(map(str, splits))}.")
    split = splits["train"] if "train" in splits else next(iter(splits.values()))
    count = min(max(math.ceil(split.num_bytes / size), 1), split.num_examples)
    edges = [split.num_examples * index // count for index in range(count + 1)]
    slice_bytes = max(split.num_bytes // count, 1)
    return [(f"{split.name}[{start}:{stop}]", slice_bytes) for start, stop in itertools.pairwise(edges)]


def records(builder: Any, split: str, keys: Sequence[str] | None = None) -> Iterator[dict[str, Any]]:
    """A split's records in their stored order, as NumPy values; with `keys`, only those features."""
    tf = tensorflow()
    import tensorflow_datasets as tfds

    in_order = tfds.ReadConfig(interleave_cycle_length=1, try_autocache=False)
    dataset = builder.as_dataset(split, shuffle_files=False, read_config=in_order)
    if keys:
        dataset = dataset.map(lambda record: {key: record[key] for key in keys})
    try:
        yield from dataset.as_numpy_iterator()
    except tf.errors.OpError as error:
        bucket.raise_if_unreachable(error, builder.data_dir)
        raise UserError(f"{builder.data_dir} is damaged or incomplete: {error.message.splitlines()[0]}") from error


def read(location: str, split: str) -> list[dict[str, Any]]:
    """A split's records, in the order of the original files where they have an `idx`."""
    builder = open_builder(location)
    if split.partition("[")[0] not in builder.info.splits:
        raise UserError(f"{location} has no split {split!r}; it has {', '.join(builder.info.splits)}.")
    plain = [_plain(record, builder.info.features) for record in records(builder, split)]
    return sorted(plain, key=lambda record: record.get("idx", 0))


def _plain(value: Any, feature: Any) -> Any:
    if isinstance(value, dict):
        return {name: _plain(part, feature[name]) for name, part in value.items()}
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list):
        return [_plain(part, feature) for part in value]
    if isinstance(value, bytes):
        return value.decode()
    if hasattr(feature, "int2str"):
        return ClassLabel(value, feature.int2str(value)) if value >= 0 else None
    return value
