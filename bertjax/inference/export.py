"""What `bertjax convert` and `Model.save` do."""

import contextlib
import logging
from collections.abc import Iterator

from bertjax.errors import UserError
from bertjax.interop import loader, publish
from bertjax.interop.bundle import Bundle
from bertjax.interop.onnx import model_file
from bertjax.system import files
from bertjax.text.tokenizer_kind import Casing

FORMATS = (*publish.FORMATS, "onnx")

log = logging.getLogger(__name__)


def convert(source: str, destination: str, to: str | None, casing: Casing, int8: bool = False) -> None:
    """Writes a MODEL in the format `to`. Without one, Hugging Face becomes TF1, and anything else Hugging Face."""
    _check(destination, to, int8)
    with _watching_for_losses() as losses:
        bundle = loader.load(source, lowercase=casing.lowercase, strip_accents=casing.strip_accents)
        if to is None:
            to = "tf1" if loader.format_of(source) == "huggingface" else "huggingface"
        save(bundle, destination, to, int8)

    if losses.seen:
        verdict = "It was checked, but see above for how it may differ from its source."
    elif to == "onnx":
        verdict = "It was checked with onnxruntime."
    else:
        verdict = "It loads back identical."
    log.info("Wrote %s (%s: %s). %s", destination, to, ", ".join(bundle.params), verdict)


def save(bundle: Bundle, destination: files.PathLike, to: str, int8: bool = False) -> None:
    _check(destination, to, int8)
    if to == "onnx":
        from bertjax.inference import onnx_export  # It imports JAX, which the other formats do without.

        onnx_export.write(bundle, destination, int8)
    else:
        publish.write(bundle, destination, to)


def _check(destination: files.PathLike, to: str | None, int8: bool) -> None:
    if to not in (None, *FORMATS):
        raise UserError(f"{to!r} is not a format. Choose from {', '.join(FORMATS)}.")
    if int8 and to != "onnx":
        raise UserError("--int8 is only for --to onnx.")
    if to == "onnx":
        model_file.check_packages()
    publish.check_free(destination)


class _Losses(logging.Handler):
    """Notes whether a reader or writer left something out or changed it: with a warning, or a record marked so."""

    seen = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or hasattr(record, "leaves_out"):
            self.seen = True


@contextlib.contextmanager
def _watching_for_losses() -> Iterator[_Losses]:
    losses, package_log = _Losses(), logging.getLogger("bertjax")
    package_log.addHandler(losses)
    try:
        yield losses
    finally:
        package_log.removeHandler(losses)
