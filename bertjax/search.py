"""Searches documents by their words and by an embedder's vectors. A query a line in; its best documents out."""

import argparse
import sys
from collections.abc import Sequence

from bertjax.inference import command
from bertjax.system import cache, cli
from bertjax.tasks.search.documents import DocumentFiles


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="bertjax search", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--model", required=True, help="an embedder: a Hugging Face name or folder, or a workdir")
    add("--documents", required=True, metavar="PATH", help="a folder of text files and tables, or one of them")
    add("--index", metavar="DIR", help="keeps the vectors, so that only new passages are embedded next time")
    add("--reranker", metavar="MODEL", help="puts the best documents in its own order")
    add("--top-k", type=int, default=10, metavar="K", help="documents for each query; default: 10")
    add("--input", metavar="FILE", help="a query on each line, or a table with `query`; default: standard input")
    add("--output", metavar="FILE", help="JSON lines; default: standard output")
    add("--text", default="", metavar="COLUMN", help="the documents' column in a table; default: text")
    add("--encoding", default="utf-8", help="of the documents and the queries")
    flags = parser.parse_args(argv)

    cache.keep_compiled_programs()
    documents = DocumentFiles(flags.documents, flags.text, flags.encoding)
    source, output = (None if name == "-" else name for name in (flags.input, flags.output))
    command.search(flags.model, documents, flags.index, flags.reranker, flags.top_k, source, output)


if __name__ == "__main__":
    sys.exit(cli.run(main))
