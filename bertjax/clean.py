"""Writes a corpus without its copies, near copies and repeated lines, with a report. Running it again resumes."""

import argparse
import sys
from collections.abc import Sequence

from bertjax.cleaning import run
from bertjax.data.corpus.layouts import LAYOUTS, Reading
from bertjax.data.corpus.store_writer import Share
from bertjax.system import cli


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="bertjax clean", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--corpus", required=True, help="files, folders, globs or tfds:NAME, separated by commas")
    add("--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--language", default="", metavar="CODE", help="keep only this language, such as de; or several, as in no,nn")
    add("--web", action="store_true", help="also drop what FineWeb-2's rules of quality would")
    add("--exclude", nargs="+", action="extend", default=[], metavar="FILE", help="drop what overlaps these test files")
    add("--shard", metavar="I/N", help="only share I, from 0, of N; the last to end finishes the corpus")
    add("--allow-few", action="store_true", help="go on even if almost nothing would be kept")
    add("--layout", default="auto", choices=["auto", *LAYOUTS], metavar="NAME", help="as data.layout")
    add("--encoding", default="utf-8", help="of the corpus and the test files")
    add("--text-key", default="text", metavar="KEY", help="the text's field in JSON, Parquet and TFDS corpora")
    flags = parser.parse_args(argv)

    share = Share.parse(flags.shard) if flags.shard else Share(0, 1)
    reading = Reading(flags.layout, flags.encoding, flags.text_key)
    request = run.CleaningRequest(flags.corpus, reading, flags.language, flags.web, flags.exclude, flags.allow_few)
    run.clean(request, flags.output, share)


if __name__ == "__main__":
    sys.exit(cli.run(main))
