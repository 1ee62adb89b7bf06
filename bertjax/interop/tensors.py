"""Reads weight files, and turns stored tensors into parameters and back by a table of `names.Tensor`.

Nothing is ever left to start random here.
"""

import contextlib
import dataclasses
import logging
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import safetensors

from bertjax.errors import UserError, some
from bertjax.interop import torch_files
from bertjax.interop.names import WORD_TABLE, Shape, Shapes, Tensor
from bertjax.system import files

Arrays = dict[str, np.ndarray]
_LISTED = 8  # Names in a message.
WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PATTERNS = (WEIGHTS, SHARD_INDEX, "model-*.safetensors")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Stored:
    """The tensors of an open file, by name."""

    shapes: Shapes
    read: Callable[[str], np.ndarray]


class Exported(NamedTuple):
    named: Arrays  # Under the table's names.
    unnamed: Arrays  # The parameters that the table has no name for, under our flat names.


def flatten(params: Mapping[str, Any]) -> Arrays:
    """Returns the arrays by their paths. `model.parameters.flatten` would cost an import of JAX and Flax."""
    flat: Arrays = {}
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


def export(params: Mapping[str, Any], table: Iterable[Tensor]) -> Exported:
    flat = flatten(params)
    present = [tensor for tensor in table if tensor.parameters[0] in flat]
    covered = {name for tensor in present for name in tensor.parameters}
    return Exported(
        named={tensor.name: _join(tensor, flat) for tensor in present},
        unnamed={name: np.asarray(value, order="C") for name, value in flat.items() if name not in covered},
    )


def assemble(source: object, stored: Stored, table: Iterable[Tensor], shapes: Shapes, encoder_prefix: str) -> Arrays:
    """Flat parameters of the given `shapes`: the whole encoder, and each head that has any tensor stored.

    A stored tensor that is not in the table is an error if its name starts with `encoder_prefix`. Messages call the
    model `source`.
    """
    table = list(table)
    parts = {"encoder"} | {tensor.part for tensor in table if tensor.name in stored.shapes}
    if "masked_lm" in parts:
        parts.add("transform")
    wanted = [tensor for tensor in table if tensor.part in parts]
    _check(source, stored.shapes, wanted, shapes, encoder_prefix)

    flat = {name: np.empty(shapes[name], np.float32) for tensor in wanted for name in tensor.parameters}
    for tensor in wanted:
        value = stored.read(tensor.name)
        if value.dtype.kind in "iub":
            raise UserError(
                f"{tensor.name} in {source} is quantised ({value.dtype}). Use the model's unquantised weights."
            )
        _split_into(flat, tensor, value)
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


def has_weights(folder: files.Path) -> bool:
    """Whether a folder has safetensors. A pickle is read only where there is nothing else."""
    return (folder / WEIGHTS).exists() or (folder / SHARD_INDEX).exists()


@contextlib.contextmanager
def open_folder(folder: files.Path, source: object) -> Iterator[Stored]:
    """The tensors of all the shards. Messages call the model `source`."""
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)

    if not has_weights(folder) and torch_files.are_in(folder):
        yield _from_pickles(folder, source)
        return
    shards = _shard_names(folder, source, WEIGHTS, SHARD_INDEX)
    with on_local_disk([folder / shard for shard in shards]) as local, contextlib.ExitStack() as stack:
        readers: dict[str, Any] = {}  # By tensor name.
        for shard in shards:
            try:
                reader = stack.enter_context(safetensors.safe_open(str(local / shard), framework="numpy"))
            except safetensors.SafetensorError as error:
                message = f"{folder / shard} cannot be read; it may be truncated or damaged ({error})."
                raise UserError(message) from error
            readers |= dict.fromkeys(reader.keys(), reader)
        yield Stored(
            shapes={name: tuple(reader.get_slice(name).get_shape()) for name, reader in readers.items()},
            read=lambda name: readers[name].get_tensor(name),
        )


def _from_pickles(folder: files.Path, source: object) -> Stored:
    torch_files.check_readable(source)
    shards = _shard_names(folder, source, torch_files.WEIGHTS, torch_files.SHARD_INDEX)
    with on_local_disk([folder / shard for shard in shards]) as local:
        arrays = {name: array for shard in shards for name, array in torch_files.read(local / shard).items()}
    return Stored({name: array.shape for name, array in arrays.items()}, arrays.__getitem__)


def _join(tensor: Tensor, flat: Arrays) -> np.ndarray:
    """A tensor's value, from our parameters."""
    arrays = [flat[name] for name in tensor.parameters]
    if tensor.layer is not None:
        arrays = [stack[tensor.layer] for stack in arrays]
    value = arrays[0] if len(arrays) == 1 else np.concatenate(arrays, axis=-1)
    return np.ascontiguousarray(value.T if tensor.transposed else value)


def _split_into(flat: Arrays, tensor: Tensor, value: np.ndarray) -> None:
    """The reverse of `_join`."""
    arrays = np.split(value.T if tensor.transposed else value, len(tensor.parameters), axis=-1)
    for name, array in zip(tensor.parameters, arrays, strict=True):
        if tensor.layer is None:
            flat[name][...] = array
        else:
            flat[name][tensor.layer] = array


def _joined_shape(tensor: Tensor, shapes: Shapes) -> Shape:
    """The shape that `_join` gives."""
    shape = shapes[tensor.parameters[0]]
    if tensor.layer is not None:
        shape = shape[1:]
    *leading, last = shape
    shape = (*leading, last * len(tensor.parameters))
    return shape[::-1] if tensor.transposed else shape


def _check(source: object, stored: Shapes, wanted: list[Tensor], shapes: Shapes, encoder_prefix: str) -> None:
    """Refuses tensors that are missing, extra or of the wrong shape, all in one message."""
    expected = {tensor.name: _joined_shape(tensor, shapes) for tensor in wanted}
    missing = [name for name in expected if name not in stored]
    misshapen = [name for name in expected if name in stored and stored[name] != expected[name]]
    unknown = sorted(stored.keys() - expected.keys())
    # With tensors missing, any unknown name may be one of them under another name.
    extra = unknown if missing else [name for name in unknown if name.startswith(encoder_prefix)]

    if missing or extra or misshapen:
        wrong_shapes = [f"{name} is {list(stored[name])}, not {list(expected[name])}" for name in misshapen]
        lines = [f"The tensors in {source} do not match its config."]
        for heading, found in {"Missing": missing, "Extra": extra, "Wrong shape": wrong_shapes}.items():
            if found:
                lines.append(f"  {heading} ({len(found)}): {some(found, _LISTED, '; ')}")
        if any(tensor.name in misshapen and WORD_TABLE in tensor.parameters for tensor in wanted):
            lines.append("To grow a model's vocabulary, use `bertjax vocab --extend MODEL`.")
        raise UserError("\n".join(lines))
    if unknown:
        message = "Ignoring tensors of %s that no head here uses: %s"  # Too common for a warning.
        log.info(message, source, some(unknown, _LISTED, "; "), extra={"leaves_out": True})


def _shard_names(folder: files.Path, source: object, whole: str, index: str) -> list[str]:
    """Returns the name of the `whole` file, or else those that the `index` lists."""
    if (folder / whole).exists():
        return [whole]
    if not (folder / index).exists():
        raise UserError(f"{source} has no weights: neither {WEIGHTS} nor {torch_files.WEIGHTS}.")
    shard_of_tensor = files.read_json(folder / index).get("weight_map", {})
    shards = sorted(set(shard_of_tensor.values())) or [whole]
    if absent := [shard for shard in shards if not (folder / shard).exists()]:
        raise UserError(f"{source} lacks {', '.join(absent)}, which its {index} lists.")
    return shards
