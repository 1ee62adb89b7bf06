"""Learns BPE and Unigram tokenizers, with BERT's special tokens and template. The same text gives the same result."""

import collections
import io
import json
import logging
import re
import string
import unicodedata
from collections.abc import Iterable, Iterator

import tokenizers

from bertjax.errors import UserError
from bertjax.text import tokenizer_file
from bertjax.text.examples import Template
from bertjax.text.subword import classes, tokenizer
from bertjax.text.subword.tokenizer import Bpe, Unigram
from bertjax.text.tokenizer import BERT_TOKENS, AddedToken
from bertjax.text.tokenizer_file import Json
from bertjax.text.tokenizer_kind import Casing

MIN_BPE_PIECES = len(BERT_TOKENS) + len(tokenizer.BYTE_OF_CHARACTER)
MIN_UNIGRAM_PIECES = 16

# GPT-2's pattern, but for the marks (\p{M}). It cuts a Hindi word at every vowel sign, and this keeps them in.
_BPE_WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?[\p{L}\p{M}]+| ?\p{N}+| ?[^\s\p{L}\p{M}\p{N}]+|\s+(?!\S)|\s+"
_LONGEST_WORD = 256  # Characters. Both trainers are slow on longer ones, which are cut.
_TOO_LONG = re.compile(rf"\S{{{_LONGEST_WORD}}}")
_RARE = 1e-6  # A character with less than this share of the text gets no Unigram piece.
_WORD_END = "\ue000"  # A private-use character, which SentencePiece joins to no letter.
_SENTENCEPIECE_MARKS = {tokenizer.METASPACE, "▅", "\0", _WORD_END}  # Which its trainer does not take as text.
_NO_WORDS = "The corpus has no words to learn a vocabulary from."

log = logging.getLogger(__name__)


def learn_bpe(texts: Iterable[str], size: int, casing: Casing) -> Bpe:
    """Exactly `size` pieces: the special tokens, the 256 bytes, then merges in the order that they were found."""
    words = {"type": "Split", "pattern": {"Regex": _BPE_WORD}, "behavior": "Isolated", "invert": False}
    stages = {
        "normalizer": _normalizer(casing),
        "pre_tokenizer": classes.pre_tokenizers(words, classes.byte_level(use_regex=False)),
        "decoder": classes.byte_level(),
    }
    trained = tokenizer_file.load({**stages, "model": {"type": "BPE", "vocab": {}, "merges": []}})
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=list(BERT_TOKENS),
        initial_alphabet=list(tokenizer.BYTE_OF_CHARACTER),
        show_progress=False,
    )
    # The store encodes all but a document's first sentence after a space.
    trained.train_from_iterator((" " + text for text in _prepared(texts)), trainer)
    learned = json.loads(trained.to_str())["model"]
    pieces = sorted(learned["vocab"], key=learned["vocab"].get)
    pieces += _unused(len(pieces), size)
    vocab = {piece: piece_id for piece_id, piece in enumerate(pieces)}
    model = {"type": "BPE", "vocab": vocab, "merges": learned["merges"]}
    # The first step leaves a piece's leading space out of its offsets.
    post_processor = {"type": "Sequence", "processors": [classes.byte_level(), _template()]}
    return Bpe(_content(stages, post_processor, model), BERT_TOKENS)


def learn_unigram(texts: Iterable[str], size: int, casing: Casing) -> Unigram:
    """Exactly `size` pieces. SentencePiece learns them, since the trainer of `tokenizers` differs from run to run."""
    stages = classes.sentencepiece_stages({}, []) | {"normalizer": _normalizer(casing)}
    normalizer = tokenizer_file.load({**stages, "model": {"type": "BPE", "vocab": {}, "merges": []}}).normalizer
    words = collections.Counter(word for text in _prepared(texts) for word in normalizer.normalize_str(text).split())

    room = size - len(BERT_TOKENS)
    alphabet = _alphabet(words, room - 1)  # The mark of a word's start needs a piece too.
    # With room to spare, no ASCII is unknown.
    printable = normalizer.normalize_str(string.digits + string.ascii_letters + string.punctuation)
    spare = sorted(set(printable) - alphabet)
    if len(alphabet) + len(spare) > room // 2:
        spare = []
    scored = _train_sentencepiece(_within(alphabet, words), room - len(spare))
    scored = {piece: score for piece, score in scored.items() if piece not in BERT_TOKENS}

    lowest = min(scored.values())
    filler = spare + _unused(len(BERT_TOKENS) + len(scored) + len(spare), size)
    scores = dict.fromkeys(BERT_TOKENS, 0.0) | scored | dict.fromkeys(filler, lowest)
    vocab = [[piece, score] for piece, score in scores.items()]
    model = {"type": "Unigram", "unk_id": BERT_TOKENS.index(BERT_TOKENS.unk), "vocab": vocab}
    return Unigram(_content(stages, _template(), model), BERT_TOKENS)


def _prepared(texts: Iterable[str]) -> list[str]:
    """A list, because the library would wrap an error from reading the corpus in one of its own."""
    prepared = [_TOO_LONG.sub(r"\g<0> ", tokenizer_file.encodable(text)) for text in texts if text.strip()]
    if not prepared:
        raise UserError(_NO_WORDS)
    return prepared


def _normalizer(casing: Casing) -> Json:
    steps: list[Json] = []
    if casing.lowercase:
        steps.append({"type": "Lowercase"})
    if casing.strip_accents:  # The marks that BERT strips. The library's StripAccents takes more.
        steps += [{"type": "NFD"}, {"type": "Replace", "pattern": {"Regex": r"\p{Mn}"}, "content": ""}]
    return classes.normalizers(*steps, {"type": "NFC"})


def _alphabet(words: collections.Counter[str], room: int) -> set[str]:
    counts: collections.Counter[str] = collections.Counter()
    for word, count in words.items():
        for character in word:
            counts[character] += count
    rare = _RARE * counts.total()
    needed = [character for character, count in counts.most_common() if count >= rare]
    needed = [character for character in needed if character not in _SENTENCEPIECE_MARKS]
    if not needed:
        raise UserError(_NO_WORDS)
    if len(needed) > room:
        log.warning("The text needs %d pieces for its characters alone, so some will be [UNK].", len(needed))
    return set(needed[:room])


def _within(alphabet: set[str], words: collections.Counter[str]) -> Iterator[tuple[str, int]]:
    """The words and their counts, cut at each character that is not in the alphabet."""
    for word, count in words.items():
        if not alphabet.issuperset(word):
            word = "".join(character if character in alphabet else " " for character in word)
        for part in word.split():
            yield part, count


def _train_sentencepiece(words: Iterable[tuple[str, int]], size: int) -> dict[str, float]:
    """Up to `size` pieces and their log-probabilities, likeliest first."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(f"{word}\t{count}" for word, count in _with_endings(words)),
        input_format="tsv",
        model_writer=model,
        model_type="unigram",
        vocab_size=size + 2,  # Its own <unk>, which comes first, and the mark of a word's end.
        hard_vocab_limit=False,
        bos_id=-1,
        eos_id=-1,
        character_coverage=1.0,
        normalization_rule_name="identity",
        num_threads=1,  # The scores depend on the order in which threads' counts are added.
        minloglevel=2,
    )
    learned = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    scored = {learned.id_to_piece(index): learned.get_score(index) for index in range(1, learned.get_piece_size())}
    pieces = [piece for piece in scored if _WORD_END not in piece]
    pieces.sort(key=lambda piece: len(piece) > 1)  # If one is too many, it must not be a character.
    kept = set(pieces[:size])
    return {piece: score for piece, score in scored.items() if piece in kept}


def _with_endings(words: Iterable[tuple[str, int]]) -> Iterator[tuple[str, int]]:
    """Gives each repeated word a second ending. SentencePiece proposes only pieces that it sees go on in two ways."""
    for word, count in words:
        if count > 1 and unicodedata.category(word[-1]).startswith(("L", "M")):
            yield word, count - 1
            yield word + _WORD_END, 1
        else:
            yield word, count


def _unused(count: int, size: int) -> list[str]:
    if count < size:
        log.info("This text gives only %d pieces; [unused] entries fill the vocabulary to %d.", count, size)
    return [f"[unused{index}]" for index in range(size - count)]


def _template() -> Json:
    template = Template.as_in_bert(BERT_TOKENS.index(BERT_TOKENS.cls), BERT_TOKENS.index(BERT_TOKENS.sep))
    return tokenizer_file.write_template(template, BERT_TOKENS)


def _content(stages: Json, post_processor: Json, model: Json) -> Json:
    added = [AddedToken(index, token, lstrip=token == BERT_TOKENS.mask) for index, token in enumerate(BERT_TOKENS)]
    return tokenizer_file.content_of(model, stages | {"post_processor": post_processor}, added)
