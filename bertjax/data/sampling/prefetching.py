"""Builds rows on tf.data's threads while the reader is busy with earlier ones."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from bertjax.data.sampling.packing import Rows
from bertjax.system.framework import tensorflow


def in_order(
    build: Callable[[int], Rows], count: int, shapes: dict[str, tuple[int, type]], ahead: int, threads: int = 1
) -> Iterator[Rows]:
    """build(0), build(1), ... from tf.data's threads, `ahead` of the reader. With 0 it is a plain loop.

    Either way, an exception from `build` reaches the reader as itself, after the results before it.
    More threads help only a `build` that waits for files. One that computes loses time passing the GIL around.
    """
    if not ahead:
        return map(build, range(count))
    tf = tensorflow()
    dtypes = [dtype for _, dtype in shapes.values()]
    failures: dict[int, BaseException] = {}

    def build_arrays(index: np.ndarray) -> list[np.ndarray]:
        try:
            rows = build(int(index))
            return [rows[name] for name in shapes]
        except BaseException as error:  # tf.data would log it, and raise an error of its own in its place.
            failures[int(index)] = error
            return [np.empty(0, dtype) for dtype in dtypes]

    def read(results: Iterable[tuple[np.ndarray, ...]]) -> Iterator[Rows]:
        for index, arrays in enumerate(results):
            if index in failures:
                raise failures.pop(index)
            yield dict(zip(shapes, arrays, strict=True))

    dataset = tf.data.Dataset.range(count).map(
        lambda index: tuple(tf.numpy_function(build_arrays, [index], dtypes)), num_parallel_calls=threads
    )
    return read(dataset.prefetch(ahead).as_numpy_iterator())
