"""Converts a model between Hugging Face and TF1 formats, and checks the result by loading it back."""

import argparse
import sys
from collections.abc import Sequence

from bertjax.interop import conversion, publish
from bertjax.system import cli
from bertjax.text.tokenizer_kind import Casing


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="bertjax convert", description=__doc__, allow_abbrev=False)
    parser.add_argument("source", help="a Hugging Face name or folder, a TF1 checkpoint, or a workdir")
    parser.add_argument("destination", help="a new or empty folder")
    parser.add_argument("--to", choices=publish.FORMATS, help="default: tf1 from Hugging Face, otherwise huggingface")
    cli.add_casing(parser)
    flags = parser.parse_args(argv)
    conversion.convert(flags.source, flags.destination, flags.to, Casing(flags.lowercase, flags.strip_accents))


if __name__ == "__main__":
    sys.exit(cli.run(main))
