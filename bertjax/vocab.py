"""Learns a vocabulary from a corpus, or gives a model a new vocabulary, fewer pieces or more words."""

import argparse
import sys
from collections.abc import Iterable, Sequence

from bertjax.errors import UserError
from bertjax.interop import extend_vocab, publish, replace_vocab, trim_vocab
from bertjax.system import cli, files
from bertjax.text import kinds
from bertjax.text.tokenizer_kind import Casing


def main(argv: Sequence[str] | None = None) -> None:
    flags = _parse(argv)
    publish.check_free(flags.output)
    casing = Casing(flags.lowercase, flags.strip_accents)

    def read_texts() -> Iterable[str]:
        from bertjax.data.corpus import sources

        characters = trim_vocab.SAMPLE_CHARACTERS if flags.trim else None
        return sources.sample_text(flags.corpus, flags.encoding, flags.text_key, characters)

    if flags.replace:
        replace_vocab.write_replaced(flags.replace, flags.output, read_texts, flags.size, casing)
    elif flags.trim:
        trim_vocab.write_trimmed(flags.trim, flags.output, read_texts, flags.size, casing)
    elif flags.extend:
        word_list = extend_vocab.WordList(flags.words, flags.encoding) if flags.words else None
        mining = extend_vocab.Mining(read_texts, flags.size) if flags.corpus else None
        extend_vocab.write_extended(flags.extend, flags.output, word_list, mining, flags.fill_unused, casing)
    else:
        kinds.learn_new(flags.kind or kinds.DEFAULT, files.path(flags.output), read_texts, flags.size, casing)


def _parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="bertjax vocab", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--corpus", help="files, folders, globs or tfds:NAME, separated by commas")
    add("--size", type=int, metavar="N", help="pieces in the result, all told; with --trim, the most to keep")
    add("--kind", choices=list(kinds.KINDS), help=f"of the vocabulary to learn; default: {kinds.DEFAULT}")
    add("--output", required=True, metavar="DIR", help="a new or empty folder")
    change = parser.add_mutually_exclusive_group().add_argument
    change("--replace", metavar="MODEL", help="write this model with a vocabulary learned from --corpus")
    change("--trim", metavar="MODEL", help="write this model with only the pieces that --corpus needs")
    change("--extend", metavar="MODEL", help="write this model with words from --corpus, --words or both")
    add("--words", metavar="FILE", help="with --extend: words to add, one a line")
    add("--fill-unused", action="store_true", help="with --extend: take over the [unusedN] entries first")
    add("--encoding", default="utf-8", help="of the corpus and the word list")
    add("--text-key", default="text", metavar="KEY", help="the text's field in JSON, Parquet and TFDS corpora")
    cli.add_casing(parser)
    flags = parser.parse_args(argv)

    if not flags.extend and (flags.words or flags.fill_unused):
        raise UserError("--words and --fill-unused change a model's vocabulary, so they need --extend MODEL.")
    if flags.kind and (flags.extend or flags.replace or flags.trim):
        raise UserError("A model keeps its own kind of tokenizer, so leave --kind out.")
    if flags.trim and not flags.corpus:
        raise UserError("--trim needs --corpus, which says what pieces to keep.")
    has_corpus, has_size = bool(flags.corpus), flags.size is not None or bool(flags.trim)
    if has_corpus != has_size or not (has_corpus or flags.words):
        raise UserError("Give both --corpus and --size, or --extend MODEL with --words FILE.")
    return flags


if __name__ == "__main__":
    sys.exit(cli.run(main))
