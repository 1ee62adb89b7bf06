"""Learns a WordPiece vocabulary from a corpus, or gives a model more words."""

import argparse
import logging
import sys
from collections.abc import Iterable, Sequence

from bertjax.errors import UserError
from bertjax.interop import growth, loader, publish
from bertjax.system import cli, files
from bertjax.text.wordpiece import learner
from bertjax.text.wordpiece import storage as tokenizer_files
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece

_ACCENT_SAMPLE = 2000  # Texts looked at.

log = logging.getLogger("bertjax.vocab")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="bertjax vocab", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--corpus", help="files, folders, globs or tfds:NAME, separated by commas")
    add("--size", type=int, metavar="N", help="pieces in the result, with --extend counting the model's own")
    add("--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--extend", metavar="MODEL", help="write this model with words from --corpus, --words or both")
    add("--words", metavar="FILE", help="with --extend: words to add, one a line")
    add("--fill-unused", action="store_true", help="with --extend: take over the [unusedN] entries first")
    add("--encoding", default="utf-8", help="of the corpus and the word list")
    add("--text-key", default="text", metavar="KEY", help="the text's field in JSON, Parquet and TFDS corpora")
    cli.add_casing(parser)
    flags = parser.parse_args(argv)

    if not flags.extend and (flags.words or flags.fill_unused):
        raise UserError("--words and --fill-unused change a model's vocabulary, so they need --extend MODEL.")
    if bool(flags.corpus) != (flags.size is not None) or not (flags.corpus or flags.words):
        raise UserError("Give both --corpus and --size, or --extend MODEL with --words FILE.")
    publish.check_free(flags.output)
    (_extend if flags.extend else _learn)(flags)


def _learn(flags: argparse.Namespace) -> None:
    learner.check_size(flags.size)
    lowercase = flags.lowercase is not False
    normalizer = Normalizer(lowercase, lowercase if flags.strip_accents is None else flags.strip_accents)
    texts = list(_texts(flags))
    if normalizer.strip_accents:
        _warn_of_lost_accents(texts)
    tokenizer = WordPiece(learner.learn(texts, flags.size, normalizer), normalizer)
    tokenizer_files.write(tokenizer, files.path(flags.output))
    log.info(
        "Wrote %d pieces to %s, with lowercase=%s and strip_accents=%s.",
        *(len(tokenizer), flags.output, normalizer.lowercase, normalizer.strip_accents),
    )


def _warn_of_lost_accents(texts: Sequence[str]) -> None:
    changed, words = learner.count_stripped(texts[:: len(texts) // _ACCENT_SAMPLE + 1])
    if changed > learner.MANY_STRIPPED * words:
        log.warning(
            "Accent stripping changes %.0f%% of the words, and may merge different ones. Pass --no-strip-accents.",
            100 * changed / words,
        )


def _extend(flags: argparse.Namespace) -> None:
    bundle = loader.load(flags.extend, lowercase=flags.lowercase, strip_accents=flags.strip_accents)
    tokenizer = bundle.tokenizer
    slots = growth.unused_ids(tokenizer) if flags.fill_unused else []
    words = growth.read_words(flags.words, tokenizer, flags.encoding) if flags.words else []
    if flags.corpus:
        room = flags.size - len(tokenizer) + len(slots)
        if flags.size < len(tokenizer) or room < max(len(words), 1):
            raise UserError(
                f"--size={flags.size} leaves too little room. It is the size of the whole new vocabulary, and "
                f"{flags.extend} has {len(tokenizer)} pieces; try --size={len(tokenizer) + len(words) + 1000}."
            )
        words = list(dict.fromkeys(words + growth.mine_words(_texts(flags), tokenizer)))[:room]
        if 0 < len(words) < room:
            log.warning("There is room for %d words, but only %d new ones occur more than once.", room, len(words))
    if not words:
        raise UserError(f"There is nothing to add: {flags.extend} has every listed or repeated word as one token.")
    extended = growth.extend(bundle, words, slots)
    publish.write(extended, flags.output)
    log.info(
        "Wrote %s with %d pieces, %d of them new: %s. Continue pre-training it, so that the new rows are learned.",
        *(flags.output, len(extended.tokenizer), len(words), ", ".join(words[:10]) + ", ..." * (len(words) > 10)),
    )


def _texts(flags: argparse.Namespace) -> Iterable[str]:
    from bertjax.data.corpus import sources as corpus

    return corpus.sample_text(flags.corpus, flags.encoding, flags.text_key)


if __name__ == "__main__":
    sys.exit(cli.run(main))
