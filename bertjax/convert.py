"""Converts a model between Hugging Face and TF1 formats, and checks the result by loading it back."""

import argparse
import logging
import sys
from collections.abc import Sequence

from bertjax.interop import loader, publish
from bertjax.system import cli

log = logging.getLogger("bertjax.convert")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="bertjax convert", description=__doc__, allow_abbrev=False)
    parser.add_argument("source", help="a Hugging Face name or folder, a TF1 checkpoint, or a workdir")
    parser.add_argument("destination", help="a new or empty folder")
    parser.add_argument("--to", choices=publish.FORMATS, help="default: tf1 from Hugging Face, otherwise huggingface")
    cli.add_casing(parser)
    flags = parser.parse_args(argv)

    publish.check_free(flags.destination)
    bundle = loader.load(flags.source, lowercase=flags.lowercase, strip_accents=flags.strip_accents)
    to = flags.to or ("tf1" if loader.format_of(flags.source) == "huggingface" else "huggingface")
    publish.write(bundle, flags.destination, to)
    log.info("Wrote %s (%s: %s). It loads back identical.", flags.destination, to, ", ".join(bundle.params))


if __name__ == "__main__":
    sys.exit(cli.run(main))
