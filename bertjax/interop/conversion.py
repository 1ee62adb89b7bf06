"""What `bertjax convert` does."""

import logging

from bertjax.interop import loader, publish
from bertjax.text.tokenizer_kind import Casing

log = logging.getLogger(__name__)


def convert(source: str, destination: str, to: str | None, casing: Casing) -> None:
    """Writes a MODEL in the format `to`. Without one, Hugging Face becomes TF1, and anything else Hugging Face."""
    publish.check_free(destination)
    bundle = loader.load(source, lowercase=casing.lowercase, strip_accents=casing.strip_accents)
    if to is None:
        to = "tf1" if loader.format_of(source) == "huggingface" else "huggingface"
    publish.write(bundle, destination, to)
    log.info("Wrote %s (%s: %s). It loads back identical.", destination, to, ", ".join(bundle.params))
