"""Stored tensors to parameters and back, by a table from `names`. Nothing is ever left to start random here."""

import contextlib
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertjax.errors import UserError, some
from bertjax.interop.names import Shape, Tensor
from bertjax.system import files

_LISTED = 8

log = logging.getLogger(__name__)


def flatten(params: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """As `model.parameters.flatten`, which would cost every conversion an import of JAX and Flax."""
    flat: dict[str, np.ndarray] = {}
    for name, value in params.items():
        if isinstance(value, Mapping):
            flat |= {f"{name}/{inner}": leaf for inner, leaf in flatten(value).items()}
        else:
            flat[name] = np.asarray(value, np.float32)
    return flat


def unflatten(flat: Mapping[str, np.ndarray]) -> dict[str, Any]:
    params: dict[str, Any] = {}
    for name, value in flat.items():
        *parents, leaf = name.split("/")
        branch = params
        for parent in parents:
            branch = branch.setdefault(parent, {})
        branch[leaf] = value
    return params


def export(params: Mapping[str, Any], table: Iterable[Tensor]) -> tuple[dict[str, np.ndarray], dict[str, np.ndarray]]:
    """Returns the tensors under the table's names, and the parameters that the table has no name for."""
    flat = flatten(params)
    tensors, named = {}, set[str]()
    for tensor in table:
        if tensor.parts[0] in flat:
            parts = [flat[part] if tensor.layer is None else flat[part][tensor.layer] for part in tensor.parts]
            joined = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=-1)
            tensors[tensor.name] = np.ascontiguousarray(joined.T if tensor.transposed else joined)
            named.update(tensor.parts)
    return tensors, {name: np.asarray(value, order="C") for name, value in flat.items() if name not in named}


def assemble(
    source: object,
    stored: Mapping[str, Shape],
    read: Callable[[str], np.ndarray],
    table: Iterable[Tensor],
    shapes: Mapping[str, Shape],
    encoder_prefixes: tuple[str, ...],
) -> dict[str, np.ndarray]:
    """Flat parameters: the whole encoder, and each head that has any tensor in `stored`.

    A stored tensor that is not in the table is an error if it starts with one of `encoder_prefixes`.
    """
    table = list(table)
    present = {"encoder"} | {_head(tensor) for tensor in table if tensor.name in stored}
    if "masked_lm" in present:
        present.add("transform")
    wanted = {tensor.name: tensor for tensor in table if _head(tensor) in present}
    expected = {name: _stored_shape(tensor, shapes) for name, tensor in wanted.items()}
    unknown = sorted(stored.keys() - wanted.keys())
    missing = [name for name in wanted if name not in stored]
    problems = {
        "Missing": missing,
        # With tensors missing, any unknown name may be one of them under another name.
        "Extra": [name for name in unknown if missing or name.startswith(encoder_prefixes)],
        "Wrong shape": [
            f"{name} is {list(stored[name])}, not {list(shape)}"
            for name, shape in expected.items()
            if stored.get(name, shape) != shape
        ],
    }
    if any(problems.values()):
        lines = [f"  {kind} ({len(found)}): {some(found, _LISTED, '; ')}" for kind, found in problems.items() if found]
        if any(stored.get(n, s) != s and wanted[n].parts == ("encoder/embeddings/word",) for n, s in expected.items()):
            lines.append("To grow a model's vocabulary, use `bertjax vocab --extend MODEL`.")
        raise UserError("\n".join([f"The tensors in {source} do not match its config.", *lines]))
    if unknown:
        log.info("Ignoring tensors of %s that no head here uses: %s", source, some(unknown, _LISTED, "; "))

    flat = {part: np.empty(shapes[part], np.float32) for tensor in wanted.values() for part in tensor.parts}
    for name, tensor in wanted.items():
        value = read(name)
        if value.dtype.kind in "iub":
            raise UserError(f"{name} in {source} is quantised ({value.dtype}). Use the model's unquantised weights.")
        pieces = np.split(value.T if tensor.transposed else value, len(tensor.parts), axis=-1)
        for part, piece in zip(tensor.parts, pieces, strict=True):
            flat[part][... if tensor.layer is None else tensor.layer] = piece
    return flat


@contextlib.contextmanager
def on_local_disk(paths: Sequence[files.Path]) -> Iterator[files.Path]:
    """A local folder with these files of one folder in it, for readers that need real files."""
    if not files.is_remote(paths[0]):
        yield paths[0].parent
        return
    with tempfile.TemporaryDirectory() as folder:
        for path in paths:
            with files.open_bytes(path) as source, open(f"{folder}/{path.name}", "wb") as copy:
                shutil.copyfileobj(source, copy)
        yield files.path(folder)


def _head(tensor: Tensor) -> str:
    return tensor.parts[0].partition("/")[0]


def _stored_shape(tensor: Tensor, shapes: Mapping[str, Shape]) -> Shape:
    *leading, last = shapes[tensor.parts[0]][tensor.layer is not None :]
    shape = (*leading, last * len(tensor.parts))
    return shape[::-1] if tensor.transposed else shape
