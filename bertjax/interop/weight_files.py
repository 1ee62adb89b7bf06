"""The safetensors files of a Hugging Face folder: one file, or shards with an index."""

import contextlib
from collections.abc import Iterator
from typing import Any

import safetensors

from bertjax.errors import UserError
from bertjax.interop import tensors
from bertjax.system import files

WEIGHTS = "model.safetensors"
SHARD_INDEX = "model.safetensors.index.json"
PATTERNS = (WEIGHTS, SHARD_INDEX, "model-*.safetensors")


def exist(folder: files.Path) -> bool:
    return (folder / WEIGHTS).exists() or (folder / SHARD_INDEX).exists()


@contextlib.contextmanager
def open_folder(folder: files.Path, source: object) -> Iterator[tensors.Stored]:
    """The tensors of all the shards. Messages call the model `source`."""
    import ml_dtypes  # noqa: F401 (teaches NumPy bfloat16)

    shards = _shard_names(folder, source)
    with tensors.on_local_disk([folder / shard for shard in shards]) as local, contextlib.ExitStack() as stack:
        readers: dict[str, Any] = {}  # By tensor name.
        for shard in shards:
            try:
                reader = stack.enter_context(safetensors.safe_open(str(local / shard), framework="numpy"))
            except safetensors.SafetensorError as error:
                message = f"{folder / shard} cannot be read; it may be truncated or damaged ({error})."
                raise UserError(message) from error
            readers |= dict.fromkeys(reader.keys(), reader)
        yield tensors.Stored(
            shapes={name: tuple(reader.get_slice(name).get_shape()) for name, reader in readers.items()},
            read=lambda name: readers[name].get_tensor(name),
        )


def _shard_names(folder: files.Path, source: object) -> list[str]:
    if (folder / WEIGHTS).exists():
        return [WEIGHTS]
    if not (folder / SHARD_INDEX).exists():
        raise UserError(
            f"{source} has no {WEIGHTS}. A pickle such as pytorch_model.bin is never opened, because that can run "
            "code. If you trust one, load it with transformers and call save_pretrained(FOLDER), then use FOLDER."
        )
    shard_of_tensor = files.read_json(folder / SHARD_INDEX).get("weight_map", {})
    shards = sorted(set(shard_of_tensor.values())) or [WEIGHTS]
    if absent := [shard for shard in shards if not (folder / shard).exists()]:
        raise UserError(f"{source} lacks {', '.join(absent)}, which its {SHARD_INDEX} lists.")
    return shards
